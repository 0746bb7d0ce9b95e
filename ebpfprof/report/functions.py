"""Each function's self and total weight."""

from ebpfprof.profile.model import KERNEL_PATH, Location, Profile
from ebpfprof.report.stacks import names_of
from ebpfprof.report.weights import Weights

Files = dict[str, set[str]]  # the programs and libraries that have a function of each name


def total_weight(profile: Profile) -> int:
    return sum(sample.values[profile.default_type] for sample in profile.samples)


class FunctionWeights(Weights[str]):
    def __init__(self, profile: Profile) -> None:
        super().__init__(profile, names_of)
        self.files: Files = {}
        for location, names in self.keys_at.items():
            for name in names:
                self.files.setdefault(name, set()).update(_file_of(location))


def _file_of(location: Location) -> list[str]:
    if location.mapping is None:
        return []
    path = location.mapping.path
    return ["[kernel]" if path == KERNEL_PATH else path.rpartition("/")[2]]
