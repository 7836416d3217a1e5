# @package analysis.task
{}
