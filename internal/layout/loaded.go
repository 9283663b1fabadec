package layout

// LoadedDir says what each running component has read of its CA file and kubeconfig.
const LoadedDir = RunDir + "/daemon/loaded"
