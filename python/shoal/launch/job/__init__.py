"""`shoal job`: manifests for Kubeflow's operators."""
