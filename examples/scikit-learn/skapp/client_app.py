"""Each client trains for one epoch."""

from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from flwr_nmi import client_name_mod
from skapp.task import CLASSES, build, partition

app = ClientApp(mods=[client_name_mod])


@app.train()
def train(message: Message, context: Context) -> Message:
    number = int(context.node_config["partition-id"])
    x, y = partition(number, int(context.node_config["num-partitions"]))
    if number == context.run_config["bad-partition"]:
        y = CLASSES - 1 - y
    model = build(message.content.array_records["arrays"].to_numpy_ndarrays()).partial_fit(x, y)
    arrays = ArrayRecord([model.coef_, model.intercept_])
    content = RecordDict({"arrays": arrays, "metrics": MetricRecord({"num-examples": len(y)})})
    return Message(content, reply_to=message)
