# One GMM per class. The keys gmm.NAME and backend.NAME both set these.
kind: gmm
components: ${gmm.components}
iterations: ${gmm.iterations}
variance_floor: ${gmm.variance_floor}
relevance: ${gmm.relevance}
schedule: ${gmm.schedule}
tolerance: ${gmm.tolerance}
