"""From a model folder to an artifact folder."""
