"""The papers' benchmarks, and where their files are stored locally."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from biat_tsc.data.dataset import Storage
from biat_tsc.data.names import normalize_name
from biat_tsc.data.readers.directories import is_system_file
from biat_tsc.utils.cache import get_cache_root


@dataclass(frozen=True)
class Benchmark:
    """A published domain adaptation data set.

    Attributes:
        name: The value of `data.dataset`.
        homepage: The publisher's page.
        sizes: The number of labeled images in each domain.
        class_names: Whitespace-separated, in the order of the published lists.
        archive: The file name of a domain's archive. It may contain `{domain}`.
        archive_urls: By file name. An archive without one must be downloaded manually.
        list_directories: Where publishers store its list files, the few-shot lists first.
        published_shots: The shot counts that have published splits.
        domain_aliases: Domains by their other normalized names.
        is_subset: The archives contain more images, and the lists select those to use.
        is_flat: The labels come from list files, and there may be no class directories.
    """

    name: str
    homepage: str
    sizes: Mapping[str, int]
    class_names: str
    archive: str
    archive_urls: Mapping[str, str] = field(default_factory=dict)
    list_directories: tuple[str, ...] = ()
    published_shots: tuple[int, ...] = (1, 3)
    domain_aliases: Mapping[str, str] = field(default_factory=dict)
    is_subset: bool = False
    is_flat: bool = False

    @property
    def classes(self) -> list[str]:
        return self.class_names.split()

    @functools.cached_property
    def _normalized_classes(self) -> set[str]:
        return set(map(normalize_name, self.classes))

    def has_class(self, directory_name: str) -> bool:
        """False only for the class directories that a subset excludes."""
        return not self.is_subset or normalize_name(directory_name) in self._normalized_classes

    def resolve_domain(self, name: str) -> str | None:
        """Returns the domain that an argument, a directory or a list file refers to as `name`."""
        domains = {normalize_name(domain): domain for domain in self.sizes}
        return {**domains, **self.domain_aliases}.get(normalize_name(name))

    def is_domain_list(self, domain: str, file_name: str) -> bool:
        """Whether `file_name` denotes a whole domain's list, like amazon_list.txt or iList.txt."""
        stem = normalize_name(file_name.removesuffix(".txt")).removesuffix("list")
        return file_name.endswith(".txt") and self.resolve_domain(stem) == domain


_VISDA_URL = "http://csr.bu.edu/ftp/visda/2019/multi-source"

DOMAINNET = Benchmark(
    name="domainnet",
    homepage="http://ai.bu.edu/M3SDA/",
    sizes={"real": 70358, "clipart": 18703, "painting": 31502, "sketch": 24582},
    class_names="""
        aircraft_carrier alarm_clock ant anvil asparagus axe banana basket bathtub bear bee bird
        blackberry blueberry bottlecap broccoli bus butterfly cactus cake calculator camel camera
        candle cannon canoe carrot castle cat ceiling_fan cello cell_phone chair chandelier
        coffee_cup compass computer cow crab crocodile cruise_ship dog dolphin dragon drums duck
        dumbbell elephant eyeglasses feather fence fish flamingo flower foot fork frog giraffe
        goatee grapes guitar hammer helicopter helmet horse kangaroo lantern laptop leaf lion
        lipstick lobster microphone monkey mosquito mouse mug mushroom onion panda peanut pear peas
        pencil penguin pig pillow pineapple potato power_outlet purse rabbit raccoon rhinoceros
        rifle saxophone screwdriver sea_turtle see_saw sheep shoe skateboard snake speedboat spider
        squirrel strawberry streetlight string_bean submarine swan table teapot teddy-bear
        television The_Eiffel_Tower The_Great_Wall_of_China tiger toe train truck umbrella vase
        watermelon whale zebra
    """,
    archive="{domain}.zip",
    archive_urls={
        "real.zip": f"{_VISDA_URL}/real.zip",
        "sketch.zip": f"{_VISDA_URL}/sketch.zip",
        "clipart.zip": f"{_VISDA_URL}/groundtruth/clipart.zip",
        "painting.zip": f"{_VISDA_URL}/groundtruth/painting.zip",
    },
    list_directories=("multi",),
    is_subset=True,
)

OFFICE_HOME = Benchmark(
    name="office_home",
    homepage="https://www.hemanthdv.org/officeHomeDataset.html",
    sizes={"Art": 2427, "Clipart": 4365, "Product": 4439, "Real": 4357},
    class_names="""
        Alarm_Clock Backpack Batteries Bed Bike Bottle Bucket Calculator Calendar Candles Chair
        Clipboards Computer Couch Curtains Desk_Lamp Drill Eraser Exit_Sign Fan File_Cabinet
        Flipflops Flowers Folder Fork Glasses Hammer Helmet Kettle Keyboard Knives Lamp_Shade Laptop
        Marker Monitor Mop Mouse Mug Notebook Oven Pan Paper_Clip Pen Pencil Postit_Notes Printer
        Push_Pin Radio Refrigerator Ruler Scissors Screwdriver Shelf Sink Sneakers Soda Speaker
        Spoon Table Telephone ToothBrush Toys Trash_Can TV Webcam
    """,
    archive="OfficeHomeDataset_10072016.zip",
    list_directories=("office_home", "office-home"),
    domain_aliases={"realworld": "Real"},
)

OFFICE31 = Benchmark(
    name="office31",
    homepage="https://faculty.cc.gatech.edu/~judy/domainadapt/",
    sizes={"amazon": 2817, "dslr": 498, "webcam": 795},
    class_names="""
        back_pack bike bike_helmet bookcase bottle calculator desk_chair desk_lamp desktop_computer
        file_cabinet headphones keyboard laptop_computer letter_tray mobile_phone monitor mouse mug
        paper_notebook pen phone printer projector punchers ring_binder ruler scissors speaker
        stapler tape_dispenser trash_can
    """,
    archive="domain_adaptation_images.tar.gz",
    archive_urls={
        "domain_adaptation_images.tar.gz": "https://drive.usercontent.google.com/download"
        "?id=0B4IapRTv9pJ1WGZVd1VDMmhwdlE&export=download&confirm=t"
        "&resourcekey=0-gNMHVtZfRAyO_t2_WrOunA"
    },
    list_directories=("office",),
)

IMAGECLEF = Benchmark(
    name="imageclef",
    homepage="https://www.imageclef.org/2014/adaptation",
    sizes={"b": 600, "c": 600, "i": 600, "p": 600},
    class_names="aeroplane bike bird boat bottle bus car dog horse monitor motorbike people",
    archive="image_CLEF.zip",
    list_directories=("image-clef", "list"),
    published_shots=(),
    domain_aliases={"bing": "b", "caltech": "c", "imagenet": "i", "pascal": "p"},
    is_flat=True,
)

BENCHMARKS = {x.name: x for x in (DOMAINNET, OFFICE_HOME, OFFICE31, IMAGECLEF)}


class DomainImages(NamedTuple):
    storage: Storage
    origin: str  # The directory that was read, for messages.
    list_file: Path | None  # The labels distributed with the images, if any.


def get_default_root(benchmark: Benchmark) -> Path:
    """Returns the directory used without `data.root`. Clearing the cache does not delete it."""
    return get_cache_root() / "biat_tsc-datasets" / benchmark.name


def find_extracted_directory(benchmark: Benchmark, domain: str, root: Path) -> Path | None:
    """Searches `root` and its subdirectories, since extracting an archive often adds a level."""
    for pattern in ("*/", "*/*/"):
        for directory in sorted(root.glob(pattern)):
            is_hidden = any(map(is_system_file, directory.relative_to(root).parts))
            if benchmark.resolve_domain(directory.name) == domain and not is_hidden:
                return directory
    return None
