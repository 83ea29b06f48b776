"""Data sets as the `datasets` library and the Hub keep them: which files hold a split."""
