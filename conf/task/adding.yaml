# @package _global_
defaults:
  - /layerbench_schema/task_adding@task
  - _self_

epochs: 10
learning_rate: 0.01
decay: 0.8
validation_split: 0.1
