"""Text generation with a Llama-family model. See README.md."""
