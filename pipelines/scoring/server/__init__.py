"""An HTTP server around a Scorer. It needs neither Spark nor TorchRec."""
