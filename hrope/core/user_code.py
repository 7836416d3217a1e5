# FORWARD
from hrope.core.plugins import Sources as Sources
from hrope.core.plugins import _importer as _importer
from hrope.core.plugins import digest_of as digest_of
from hrope.core.plugins import pin_sources as pin_sources
from hrope.core.plugins import pinned_sources as pinned_sources
from hrope.core.plugins import relative_path as relative_path
