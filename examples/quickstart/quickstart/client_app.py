"""The ClientApp. `client_name_mod` is optional: it puts names in the log in place of node ids."""

from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from flwr_nmi import client_name_mod
from quickstart.data import count_classes, load_partition
from quickstart.model import Net, evaluate, train

app = ClientApp(mods=[client_name_mod])


@app.train()
def train_locally(message: Message, context: Context) -> Message:
    config = context.run_config
    classes = count_classes(context)
    images, labels = load_partition(context)
    is_bad = context.node_config["partition-id"] == config["bad-partition"]
    server_round = int(str(message.content["config"]["server-round"]))
    if is_bad and server_round >= int(config["bad-from-round"]):
        labels = classes - 1 - labels

    model = Net(images.shape[1], classes)
    model.load_state_dict(message.content.array_records["arrays"].to_torch_state_dict())
    epochs = int(config["local-epochs"])
    rate = float(config["learning-rate"])
    proximal_mu = float(str(message.content["config"].get("proximal-mu", 0)))
    train(model, images, labels, epochs, rate, proximal_mu)

    metrics = MetricRecord({"num-examples": len(labels)})
    content = RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics})
    return Message(content, reply_to=message)


@app.evaluate()
def evaluate_locally(message: Message, context: Context) -> Message:
    """The global model on this site's own data. The monitor logs whatever numbers are sent."""
    images, labels = load_partition(context)
    model = Net(images.shape[1], count_classes(context))
    model.load_state_dict(message.content.array_records["arrays"].to_torch_state_dict())
    metrics = MetricRecord({"num-examples": len(labels), **evaluate(model, images, labels)})
    return Message(RecordDict({"metrics": metrics}), reply_to=message)
