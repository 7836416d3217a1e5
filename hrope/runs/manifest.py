# FORWARD
from hrope.runs.folder import CODE_FOLDER as CODE_FOLDER
from hrope.runs.folder import CORPUS_FOLDER as CORPUS_FOLDER
from hrope.runs.folder import METRICS_FILE as METRICS_FILE
from hrope.runs.folder import Inputs as Inputs
from hrope.runs.folder import Manifest as Manifest
from hrope.runs.folder import installed_versions as installed_versions
from hrope.runs.folder import read_manifest as read_manifest
