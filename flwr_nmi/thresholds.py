"""The numbers that decide which problems and groups the monitor tells of.

docs/method.md explains the rules. They were chosen on the validation study's tuning runs.
A turn is a round in which a client takes part. Skill is 0 for a guess and 1 for a perfect model.
A pair of numbers has the threshold that holds for two turns in a row, and then the one that holds
at once.
"""

# Opening and closing a problem

CALM = 0.8  # of a threshold: below this a check finds nothing, so a borderline case cannot flicker
TURNS_TO_CLOSE = 2  # in a row with nothing found; one is enough for what showed only once
SOUND_TURNS = 2  # before a client's fault, for it to be called a change
GAPS_AWAY = 5  # times its usual gap away, and a client has left: by chance once in 150 times
GAPS_AVERAGED = 5  # the last gaps between a client's turns that give its usual one
MANY_SILENT = 1 / 3  # the share of the sampled clients whose silence is a problem at once
LONG_SILENT = 3  # the turns in a row after which one client's silence is a problem

# A client's behaviour, against its own past and its peers
AGAINST_ITS_PAST = (3.3, 6.6)  # the score: a weighted sum of z-scores
AGAINST_ITS_PEERS = (5.5, 7.0)  # the same score, against the other clients alone
SHIFTED = (3.5, 6.0)  # standard deviations by which the level common to all clients jumps
SHIFT_ROUNDS = 5  # for which such a jump needs attention, if it does harm
SCORE_WEIGHTS = {  # of each reading's z-score in the score
    "update_norm": 1.5,
    "reversal": 1.25,
    "new own classes": 1.25,
    "new offsets": 0.75,
    "entropy_change": 0.5,
    "first_layer_share": 0.5,
    "nmi": 0.15,
    "cka": 0.15,
}
USUAL_NOISE = {  # how far a sound client's reading moves between two rounds
    "update_norm": 0.11,
    "reversal": 0.15,
    "new own classes": 0.25,
    "new offsets": 0.25,
    "entropy_change": 0.15,
    "first_layer_share": 0.08,
    "nmi": 0.2,
    "cka": 0.3,
}
LINEAR_UP_TO = 6.0  # standard deviations beyond which a z-score counts ever less
FIRST_VERDICT = 3  # scored rounds before a run can be healthy: earlier, most faults go unseen
USUAL_ROUNDS = 50  # the least length that a run is taken to have
USUAL_TURNS = 500  # the clients times the rounds that the thresholds are set for
STRICTER_BY = 0.07  # the rise in the thresholds for each e-fold of turns beyond those
EARLY_ROUNDS = 5  # the first rounds, which are noisier
EARLY_STRICTNESS = 1.25  # multiplies the score's thresholds in those rounds
FEW_CLIENTS = 5  # among so few clients, the one logit of two classes swings widely
TWO_CLASSES_STRICTNESS = 2.0  # multiplies the score's thresholds there
STALLED = 0.01  # of its usual update norm: a client has stopped training
BLANK = 0.05  # of the first layer's usual odds against the last: a client's inputs are blank
PLAIN_LEVEL = 3.0  # what either of those counts as, where quarantine takes the worst first
STALE_ROUNDS = 15  # after which a suspect's frozen baseline says nothing of today
FORGOTTEN = 0.5  # of how often a class used to be predicted: the model has lost it
UNKNOWN = 0.1  # of an even share of the predictions: the model lacks the class
MOSTLY_RESTORES = 0.5  # of what a client moves goes to such classes: it only teaches them
PRIOR_ROUNDS = 3  # over which the model's usual predictions are averaged

# The baselines that the z-scores are against
LEVEL_TURNS = 4  # over which a client's own level is averaged
NOISE_TURNS = 10  # over which its own noise is averaged
NOISE_ROUNDS = 6  # over which the clients' common noise is averaged
BORROWED_TURNS = 3  # the common noise counts as this many turns in a client's own
LEAST_NOISE = 0.7  # of a reading's usual noise, added to every client's
WORST_TURN = 3.0  # standard deviations: no one turn adds more to the noise
STALENESS = 0.4  # of how far the federation has moved: the doubt in a client's level
FEWEST_PEERS = 3  # that a client can be set against
MOST_PEERS = 64  # of those seen last, who stand in as peers while they are absent
STEEPEST = 2.0  # the most that a reading may rise for each e-fold in a client's size
PER_SIZE_GAP = 2.0  # the noise grows by this for each e-fold between its size and its peers'

# A client's model on the classes that it holds, by the public labels
MIXED_UP = (0.45, 0.6)  # standard deviations by which a pair of classes is the wrong way round
MIXED_UP_UNTRAINED = (0.45, 1.05)  # the same for an untrained model, which mixes pairs up by chance
LAG = (0.08, 0.16)  # by which its AUC falls short of its peers'
LAG_OF_ONE_PAIR = (0.2, 0.75)  # the same with two classes, where no other pair evens out the noise
TRAINED_AUC = 0.75  # that the peers need before the labels judge anyone
HELD = 0.3  # a pair's weight from which the client counts as holding both classes
NO_GAIN = 0.02  # in AUC: a client that gains more does not lag
FEW_SAMPLES = 75  # a smaller client gets higher thresholds
INTACT = 0.7  # the share of its other classes that it answers right, for a pair to be a swap
FEWEST_INTACT = 5  # such classes

# What confirms a suspicion
RISE_IN_LOSS = 0.2  # the share by which a task's loss rises on every part of the public data
HARM = 0.15  # for a classifier: the rise in its Brier score on data like the client's own
LESS_HARM = 0.65  # of either limit is enough for a client that fails the labels or changed sharply
SLIGHT_HARM = 0.2  # of those limits: less is no harm, and as much below 0 is a clear gain
OWN_LOSS = 10.0  # times the highest training loss that any other client reports
TURNS_TO_LAPSE = 3  # after which a suspicion without harm is the client's new normal
DOMINANT = 0.5  # of the weight in the mean: the model may be as one client's data makes it
DROPPED = 0.25  # of the weight that its size would give a reply: the strategy left it out

# A client's reply
BLOWN_UP = 10.0  # times the norm of the starting weights: local training has blown up
HARD_TRAINING = 3.0  # the largest factor by which a sound round, or a new model, grows the weights
SHRUNK = 0.1  # of the first model's weights: smaller ones have decayed, and are no new model
FAR_LARGER = 20.0  # times its peers' variance in the first BatchNorm layer; sound ones stay under 5
UNRELATED = 0.12  # a cosine with the global weights: a new model's lies within this of 0
ENOUGH_TO_COMPARE = 300  # sampled weights that are not 0, for a cosine or a vote
AT_A_MODEL = 0.01  # of the gap between two starting models: a weight lies at the nearer one
LEAD_OF_ANOTHER_START = 0.08  # the share of the weights at it, less that at the global model
FIRM_LEAD = 0.2  # the same, for one client alone to be blamed: stuck training gives a smaller one
SERVER_MOVED = 0.5  # of the clients' mean update, for this round's start to be a new one

# The server's step
NO_UPDATE = 1e-5  # of the weights: a mean update below this is only rounding
STANDSTILL = 0.005  # of the clients' mean update: the server does not update the model
CRAWL = 0.05  # of the mean update: it barely moves the model
LEAP = 3.5  # times the mean update: it overshoots
BACKWARDS = -0.9  # a cosine with the mean update: it moves the model the wrong way
ASTRAY = 0.3  # a cosine with the mean update: noise drowns the updates
OFF_SCALE = 0.1  # how far from 1 the factor between its weights and the clients' mean may be
LEFT_BY_SCALE = 0.2  # of the gap between the two, that may be left without that factor
STATISTICS_LAG = 0.05  # of how far the clients' BatchNorm variances move: the global ones lag
STATISTICS_OFF = 2.0  # the factor by which they may differ from the clients' mean
TRAILING = 0.05  # in skill, behind the clients' mean outputs: the aggregate suffers

# The clients' training as a whole
SAME_UPDATE = 1e-3  # the distance between two updates, over their length
UNCHANGED = 1e-6  # an update, over the weights: nobody trains
ALL_BUT_UNCHANGED = 2e-4  # the same, while the model does badly
FEW_VALUES = 0.05  # distinct values, over the weights: they are rounded
MOSTLY_STILL = 0.6  # the share of the weights that move less than one step of that rounding
RUNAWAY_LOSS = 5.0  # times the loss of a uniform guess
GROWING = 1.03  # the factor by which the weights grow in a round, while the loss runs away

# The global model
LEARNED = 0.2  # the skill from which a model has learned, and so has something to lose
RUINED = 0.45  # of its best skill, or of its agreement with its surest answers: it is damaged
REPAIRED = 0.7  # of the same: it is repaired
LOPSIDED = 0.3  # of its best skill, left by a bias toward some classes
LOPSIDED_ROUNDS = 5  # in a row, after which such a bias is damage too
GUESSING = 0.05  # a skill within this of 0 is a guess's
SURE = 0.5  # of the way from a guess to certainty: the model is sure of an answer
FEWEST_SURE = 0.1  # of the public data, for its sure answers to stand in for labels
ENOUGH_SAMPLES = 10  # of a class in the public data, for its recall to mean something
NEVER_FOUND = 0.1  # a recall below this: the model misses the class
LEARNED_OF_MANY = 0.04  # the least skill that counts as learned, with many classes or none
RANKS_WELL = 0.4  # the skill, with its bias taken out, from which a model has learned all the same
LOSS_OF_A_LEARNER = 0.85  # of a uniform guess's loss, or of the first that was reported
ROUNDS_TO_STOP = 8  # without progress; their later half is set against the earlier
IMPROVING_ROUNDS = 3  # in which the loss has fallen steadily: the model does not suffer
SKILL_GAIN = 0.04  # between those halves, that is progress
LOSS_GAIN = 0.003  # the share by which the loss falls between them, that is progress
STEADY_LOSS_GAIN = 0.0003  # the same for a loss that falls in every round

# The public data
FIRST_RESCALING = 4  # other scales are tried in this scored round, in twice this, and so on
MENDED_GAIN = 0.12  # in skill over the best so far, once the public data is rescaled or relabelled
MENDED_SKILL = 0.6  # that the model must then reach
CLIENTS_AHEAD = 0.3  # by which the clients' own accuracy exceeds the public one
CLIENTS_ROSE = 0.15  # by which their accuracy has risen since their first evaluation

# The clients' own figures. A ratio is the worse value over the better. Key 1 is for a metric that
# should rise, and -1 for a loss.
FAR_BEHIND = {1: 0.75, -1: 0.5}  # the ratio to the median client: a client is served worst
DEVIATIONS = 4.5  # median absolute deviations that it must also lie from that median
WORSENED = {1: 0.9, -1: 0.8}  # the ratio to its own earlier figure, while the others improved
EVALUATIONS_KEPT = 5  # how far back that earlier figure lies
SERVED = 0.5  # the median client's figure, below which a model is poor and swings between clients
COLLAPSED = 0.4  # of both its own best and the median: the model fails a client

# Groups and other differences
FIRST_ESTIMATE = 3  # scored rounds before a client's pull can be told from one round's noise
TINY_CLIENT = 30  # samples: a smaller client differs from the others by chance alone
FEWEST_TO_GROUP = 4  # clients
MOST_GROUPS = 8  # that are looked for
GROUP_DECAY = 0.85  # the weight of a client's turn against its next
SILHOUETTE = 0.30  # that groups need
SILHOUETTE_FOR_ONE_TURN = 0.45  # is added to that, divided by the turns seen
SILHOUETTE_BY_CLASSES = (2.0, 3.0, 5.0), (0.2, 0.15, 0.0)  # for so few classes, so much is added
SILHOUETTE_FOR_SIZES = 0.25  # is added where the groups go by the clients' sizes
MOST_FROM_SIZES = 0.5  # of the variance in log size lies between groups that go by size
SIZE_SPREAD = 0.25  # the spread in log size that such groups also have
MOST_FROM_LABELS = 1.2  # the groups' gap in predictions, over the unexplained shift
LEAST_TO_GROUP = 0.015  # the unexplained shift below which no groups are looked for
SILHOUETTE_GAIN = 0.03  # that more groups must have over fewer
MOST_ALIKE = 0.5  # the cosine between two distinct groups
UNEQUAL_SIZES = 4.0  # the largest client's samples over the smallest's
UNEQUAL_VARIANCES = 2.1  # the same for the variances in the first BatchNorm layer

# Calibration
CALIBRATION_ROUNDS = 10  # that are averaged
OUTPUT_SHARE = 0.75  # the outputs' weight in a model's drift: skew shows best in them
STANDARD_ERRORS = 3.0  # by which the IID and the extreme simulated clients must differ
LEAST_GAP = 1.25  # the factor by which their drift must also differ
LEEWAY = 0.4  # of a level: how far the unrounded level may lie from the nearest simulated one
