"""Models of other frameworks, each as a torch module that calls that framework."""
