# @package _global_
defaults:
  - /layerbench_schema/task_forecast@task
  - _self_

epochs: 20
learning_rate: 0.005
decay: 0.9
validation_split: 0.1
