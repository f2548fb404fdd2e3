"""Each term that the views use, explained in a sentence."""

from flwr_nmi.measuring.signals import SIGNALS
from flwr_nmi.records.problems import AlertKind
from flwr_nmi.records.statuses import Status

TERMS = {signal.title: signal.meaning for signal in SIGNALS} | {
    "heterogeneity": "how far the clients' data differs, in five bands: iid (as if dealt out at "
    "random), low, moderate, high and extreme. Other mixes of classes count, and so do other "
    "inputs and labelling rules. A client's own band says how far its data lies from the rest",
    "NMI": "normalized mutual information, from 0 (unrelated) to 1 (the same). On predictions, it "
    "says whether a client's model answers as the global model does on the public data. On "
    "features, it says whether the two group that data alike. Both rise as training converges",
    "label skew": "how far a client's mix of labels lies from the federation's, from 0 (the same) "
    "to 1 (no class in common), as estimated from its model. Its interval holds the truth about "
    "nine times in ten. Papers simulate it with a Dirichlet split, whose number is the smaller the "
    "more it skews",
    "peer NMI": "whether two clients' models group the public data alike, from 0 to 1",
    "accuracy": "the share of the public data, the samples that the server holds, that the global "
    "model gets right",
    "balanced accuracy": "the mean over the classes of the share that the global model finds of "
    "each (its recall), so that a rare class counts as much as a common one",
    "R²": "the share of the public targets' variance that the global model explains: 1 is perfect, "
    "and 0 is no better than their mean",
    "Dice": "how well the regions that the global model finds overlap the marked ones, from 0 to 1",
    "RMSE": "the root of the mean squared error: how far the global model's estimates usually lie "
    "from the public targets, in their own unit",
    "IoU": "the area that is both found and marked, over the area that is either, from 0 to 1",
    "Brier score": "the squared error of a model's probabilities, from 0 (perfect) to 2",
    "skill": "how much better than a guess the global model is, from 0 to 1 (perfect)",
    "cosine": "how alike two directions are: 1 for the same, 0 for unrelated and -1 for opposite",
    "Dirichlet": "the usual way to simulate label skew; the smaller its number, the more skew",
    "public data": "the samples that the server holds, on which it runs every client's model",
    "aggregate": "the global model that the server makes of the clients' weights",
    "standard deviations": "multiples of how much a figure usually varies",
    "perplexity": "among how many tokens the global model hesitates, in effect; lower is better",
    "recall": "the share of a class's public samples that the global model gets right",
    "AUC": "how well the model ranks a class's samples above the others, from 0.5 (a guess) to 1",
    "suspected": "something unusual was measured, and no fault is proven so far",
    "loss": "the global model's error on the public data; lower is better",
    "groups": "clients that pull the model the same way, as those with another scanner or another "
    "labelling rule do",
    "quarantine": "the client trains and is scored, but its weights are left out of the aggregate",
    AlertKind.CLIENT_CHANGED: "a client no longer behaves as it used to",
    AlertKind.CLIENT_OUTLIER: "a client does not behave as its peers do",
    AlertKind.FEDERATION_SHIFTED: "most clients moved at once",
    AlertKind.CLIENT_FAILED: "a client sent an error, broken weights or no reply",
    AlertKind.CLIENT_UNDERSERVED: "by a client's own evaluation, the model no longer works there",
    AlertKind.RUN_FAULT: "the run has gone wrong, and no client's data is known to be the cause",
    Status.FAILED: "an error reply, or none",
    Status.NON_FINITE: "NaN or infinity in the weights or their outputs",
    Status.INCOMPATIBLE: "the weights do not fit the model",
    Status.COLLAPSED: "the model gives nearly the same for every sample",
}


def explain(term: str) -> str:
    """Return a term with its meaning."""
    is_code = term in (*AlertKind, *Status)
    return f"{term if is_code else term[0].upper() + term[1:]}: {TERMS[term]}."
