"""The sampler's constants. Both backends use them, so a seed gives the same draws on any device.

A draw is two Gumbel-max races. Token t is in lane t % LANES. The lanes race with their summed
probabilities, and then the winning lane's tokens with their own. That way few of a large
vocabulary's tokens need noise, which costs more to make than a logit does to read.
"""

LANES = 8192
MULTIPLIERS = (0x2C1B3C6D, 0x297A2D39)  # odd, and positive as int32
NO_TOKEN = -1  # drawn in place of a token, from logits with a NaN or an infinity
