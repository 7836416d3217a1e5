# @package analysis.loss
{}
