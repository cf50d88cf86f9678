# @package _global_
defaults:
  - /layerbench_schema/task_mnist@task
  - _self_
