"""Many nodes behind one URL, on Kubernetes."""
