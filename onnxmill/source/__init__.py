"""Getting a model's files: download, checkpoint reading, patches and tokenizers."""
