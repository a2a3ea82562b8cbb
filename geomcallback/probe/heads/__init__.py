"""Three strategies that turn windows of tokens into states, and the choice between them."""
