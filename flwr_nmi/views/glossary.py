"""Each term that a view uses, explained once."""

from flwr_nmi.measuring.signals import SIGNALS
from flwr_nmi.records import AlertKind, Status

TERMS = {signal.title: signal.meaning for signal in SIGNALS} | {
    "NMI": "normalized mutual information: whether a client's model groups the public data as the "
    "global model does, from 0 (unrelated) to 1 (the same)",
    "drift band": "NMI on a fixed scale from iid to extreme. It rises toward iid as training "
    "converges, so it is not the data's skew",
    "skew": "how far a client's mix of labels lies from the federation's, from 0 (the same) to 1 "
    "(no class in common), as estimated from its model",
    "accuracy": "the share of the public data that the global model gets right",
    "loss": "the global model's error on the public data; lower is better",
    "groups": "clients that pull the model the same way, as sites with another scanner or another "
    "labelling rule do",
    "quarantine": "the client trains and is scored, but its weights are left out of the aggregate",
    AlertKind.CLIENT_CHANGED: "a client no longer behaves as it used to",
    AlertKind.CLIENT_OUTLIER: "a client does not behave as its peers do",
    AlertKind.FEDERATION_SHIFTED: "most clients moved at once",
    Status.FAILED: "an error reply, or none",
    Status.NON_FINITE: "NaN or infinity in the weights or their outputs",
    Status.INCOMPATIBLE: "the weights do not fit the model",
    Status.COLLAPSED: "the model gives nearly the same for every sample",
}


def explain(term: str) -> str:
    is_code = term in (*AlertKind, *Status)
    return f"{term if is_code else term[0].upper() + term[1:]}: {TERMS[term]}."
