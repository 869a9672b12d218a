"""The template for reading an image between its cells."""

from tilewright.dispatch.knobs import Config
from tilewright.dispatch.template import Template, Workload
from tilewright.schedule import Schedule


class Channels(Template, op="grid_samples", target="cpu", name="channels"):
    """Vectors along the channels, which share their places and their weights.

    The transposes on either side stay out of the kernel, where they would turn each read into a gather.
    """

    def schedule(self, s: Schedule, work: Workload, config: Config) -> None:
        """The rules schedule it."""
