"""What turns tokens into logits. Only a runner knows graphs and the cache's layout."""
