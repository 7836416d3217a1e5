"""What any other part may need: errors, seeds, files, plug-ins and the like. It imports nothing else of ours."""
