# @package analysis.own_paragraph
_target_: my_ideas.own_paragraph
