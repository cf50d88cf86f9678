# Your own class, named on the command line: impl._target_=module.Class +impl.option=value
_target_: ???
frameworks: {cpu: numpy}
