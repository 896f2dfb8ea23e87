"""The stored formats. Each module holds one format's version, records, reader and writer."""
