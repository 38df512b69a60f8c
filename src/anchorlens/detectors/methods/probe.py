"""The plain probe, at the layer and penalty that its training set picks. Other detectors are compared with it."""

from anchorlens.detectors.training import Fit, Method, read_probes

METHODS = {
    "probe": Method(
        lambda weights, examples: read_probes(weights, examples, "probe"),
        lambda training: [Fit({}, plain.logit[:, None]) for plain in training.plains],
        meaning="the plain probe, on one layer's activation",
    )
}
