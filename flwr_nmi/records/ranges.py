"""The ranges that a log, or a client that scores itself, may claim. NaN is in none of them."""

from typing import Annotated

from msgspec import Meta

LARGEST = 1e300
Share = Annotated[float, Meta(ge=0, le=1)]
SignedShare = Annotated[float, Meta(ge=-1, le=1)]
Size = Annotated[float, Meta(ge=0, le=LARGEST)]
Number = Annotated[float, Meta(ge=-LARGEST, le=LARGEST)]
Count = Annotated[int, Meta(ge=0, le=2**63 - 1)]
RoundNumber = Annotated[int, Meta(ge=-(2**53), le=2**53)]
