"""What can go wrong in a training run through no fault of the library."""

from tilewright.common.errors import TilewrightError


class DataError(TilewrightError):
    """A data file or folder is missing, damaged or of the wrong kind."""


class DeviceError(TilewrightError):
    """The device asked for is unknown or absent."""


class TrainingError(TilewrightError):
    """A run could not go on."""
