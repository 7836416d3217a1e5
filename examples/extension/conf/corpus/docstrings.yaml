defaults: [text, _self_]

name: docstrings
source:
  _target_: my_ideas.docstrings
  modules: [os, posixpath, statistics, subprocess, inspect, shutil, logging, typing]
