# Each row's sizes are from the source that is linked above it. The comment says which of them the source does not fix.
description: 16 RNNs from public projects, in speech, forecasting and reinforcement learning
axes:
  workload: rnn
  dtype: [tf32, fp16]
impls:
  - auto
  - {impl: cudnn, algo: best, graph: true}
rows:
  # TF-GridNet's intra-frame LSTM in ESPnet. The batch (3 × 501 frames) and the length are derived.
  # https://github.com/espnet/espnet/blob/4bd27a7b26d8126d1dbe864523a3fac2147a2a91/egs2/wsj0_2mix/enh1/conf/tuning/train_enh_tfgridnet_tf_lr-patience3_patience5.yaml
  - mode: forward_backward
    workload: {cell: lstm, bidirectional: true, input_size: 192, hidden_size: 192, batch_size: 1503, seq_length: 62}
  # BSRNN's band LSTM in the URGENT 2026 baseline. The batch (4 × 201 frames) and the length are derived.
  # https://github.com/urgent-challenge/urgent2026_challenge_track1/blob/7acf00ffaae62901b1facce5215f3d961757b6b9/conf/models/BSRNN_baseline.yaml
  - mode: forward_backward
    workload: {cell: lstm, bidirectional: true, input_size: 196, hidden_size: 392, batch_size: 804, seq_length: 34}
  # Open-Unmix, for music separation. The length is assumed, and its dropout is left out.
  # https://github.com/sigsep/open-unmix-pytorch/blob/fb672c9584997c2b05e148eeaa65b4c23ed4693b/openunmix/model.py
  - mode: forward_backward
    workload: {cell: lstm, num_layers: 3, bidirectional: true, input_size: 512, hidden_size: 256, batch_size: 16, seq_length: 255}
  # DeepFilterNet 3, with the code's defaults. The batch is assumed, and the length derived.
  # https://github.com/Rikorose/DeepFilterNet/blob/d375b2d8309e0935d165700c91da9de862a99c31/DeepFilterNet/df/deepfilternet3.py
  - mode: forward_backward
    workload: {cell: gru, num_layers: 3, input_size: 256, hidden_size: 256, batch_size: 32, seq_length: 500}
  # NeuralHydrology's model of 531 basins. The input size is derived.
  # https://github.com/neuralhydrology/neuralhydrology/blob/76d08502a8bb2c0433a93dd4b82dca2cb38605ea/examples/06-Finetuning/531_basins.yml
  - mode: forward_backward
    workload: {cell: lstm, input_size: 31, hidden_size: 128, batch_size: 256, seq_length: 365}
  # pyannote's segmentation. The batch is assumed. The depth and length are second-hand, from
  # https://github.com/john-rocky/CoreML-Models/pull/66
  # https://github.com/pyannote/pyannote-audio/blob/b749285c5cdd4636b2edc7f766f1352c8dde9369/src/pyannote/audio/models/segmentation/PyanNet.py
  - mode: forward
    workload: {cell: lstm, num_layers: 4, bidirectional: true, input_size: 60, hidden_size: 128, batch_size: 32, seq_length: 589}
  # Kokoro's prosody predictor, with StyleTTS 2's sizes. The batch and the length are assumed.
  # https://github.com/hexgrad/kokoro/blob/dfb907a02bba8152ca444717ca5d78747ccb4bec/kokoro/modules.py
  - mode: forward
    workload: {cell: lstm, bidirectional: true, input_size: 640, hidden_size: 256, batch_size: 1, seq_length: 128}
  # NeMo's RNN-T prediction network in training. The length and the input size are assumed.
  # https://github.com/NVIDIA/NeMo/blob/8cfedd7203462cb251a914e700e5605444277561/examples/asr/conf/fastconformer/fast-conformer_transducer_bpe.yaml
  - mode: forward_backward
    workload: {cell: lstm, input_size: 640, hidden_size: 640, batch_size: 16, seq_length: 100}
  # The same network in decoding: one step a call, with its state. The input size is assumed.
  # https://github.com/NVIDIA/NeMo/blob/8cfedd7203462cb251a914e700e5605444277561/examples/asr/conf/fastconformer/fast-conformer_transducer_bpe.yaml
  - mode: forward
    workload: {cell: lstm, input_size: 640, hidden_size: 640, batch_size: 16, seq_length: 1, states: true}
  # Recurrent PPO in Stable-Baselines3 Contrib. The input size and the batch are assumed.
  # https://github.com/Stable-Baselines-Team/stable-baselines3-contrib/blob/0ca7fdd8d1150bd3a48b86016a85db036efc3b6d/sb3_contrib/common/recurrent/policies.py
  - mode: forward_backward
    workload: {cell: lstm, input_size: 64, hidden_size: 256, batch_size: 8, seq_length: 128}
  # CleanRL's PPO for Atari. The batch (8 environments in 4 minibatches) is derived.
  # https://github.com/vwxyzjn/cleanrl/blob/004f8a086a892a2a180f4dd332b90d83a968aa7a/cleanrl/ppo_atari_lstm.py
  - mode: forward_backward
    workload: {cell: lstm, input_size: 512, hidden_size: 128, batch_size: 2, seq_length: 128}
  # RSL-RL's policy update. The input size and the batch are assumed.
  # https://github.com/leggedrobotics/rsl_rl/blob/c281c32e5746e75570c1a29bfa78bca0200cc5ff/rsl_rl/modules/rnn.py
  - mode: forward_backward
    workload: {cell: lstm, input_size: 48, hidden_size: 256, batch_size: 1024, seq_length: 24}
  # RSL-RL's rollout: one step a call, with its state. The input size and the batch are assumed.
  # https://github.com/leggedrobotics/rsl_rl/blob/c281c32e5746e75570c1a29bfa78bca0200cc5ff/rsl_rl/modules/rnn.py
  - mode: forward
    workload: {cell: lstm, input_size: 48, hidden_size: 256, batch_size: 4096, seq_length: 1, states: true}
  # PufferLib's LSTM wrapper. The batch and the length are assumed.
  # https://github.com/PufferAI/PufferLib/blob/91460f7b14edd1b43d6b19150cef5c51b80cbb7f/pufferlib/models.py
  - mode: forward_backward
    workload: {cell: lstm, input_size: 128, hidden_size: 128, batch_size: 512, seq_length: 64}
  # TorchRL's benchmark of resets. The mode and the depth are assumed.
  # https://github.com/pytorch/rl/blob/ae9719f17b1517af5c2523a36c4616f003ee55cf/benchmarks/test_rnn_reset_backends_benchmark.py
  - mode: forward_backward
    workload: {cell: lstm, input_size: 32, hidden_size: 512, batch_size: 256, seq_length: 128}
  # Stanza's character language model.
  # https://github.com/stanfordnlp/stanza/blob/1f4bfdd2bff400969444cf9f290d402448c9d6d5/stanza/models/charlm.py
  - mode: forward_backward
    workload: {cell: lstm, input_size: 100, hidden_size: 1024, batch_size: 100, seq_length: 250}
