from dataclasses import dataclass


@dataclass(frozen=True)
class Job:
    number: int


@dataclass(frozen=True)
class Letter:
    number: int


@dataclass(frozen=True)
class Parcel:
    number: int


BY_DESTINATION = {"local": Job, "single": Letter, "pipelined": Parcel}
