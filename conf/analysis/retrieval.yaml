# @package analysis.retrieval
span: 32  # tokens
factor: 2  # the longest stretch between the copies, in contexts
