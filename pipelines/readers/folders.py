from xdeepfm.pipelines.readers.records import NULL_FOLDER, folder_columns, split_folder

__all__ = ["NULL_FOLDER", "folder_columns", "split_folder"]
