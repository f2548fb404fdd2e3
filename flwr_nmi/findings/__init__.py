"""What the scores say across clients and rounds."""
