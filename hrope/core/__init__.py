"""What any other part may need: errors, seeds, files, processes and plug-ins. It imports nothing else of hrope."""
