defaults:
  - _self_
  - common
  - recipe: standard
  - model: hierarchical
  - corpus: wikitext2
  - scale: paper
  - logger: wandb

corpora: null  # a folder or list of files, folders or prepared stores: with -m, a job for each
encoding: null  # a subclass of hrope.Encoding, such as my_ideas.MyBias; model= then picks the labels that it gets
task: null  # copy, address, table, flip_flop, count, recall, or a function such as my_ideas.reverse, in place of a corpus
graft: null  # the Hub id or folder of a pretrained model, which gets the axes as new planes
block: gpt  # the paper's; or llama, with RMSNorm and SwiGLU
model:
  block: ${block}
  kv_heads: null  # fewer than heads gives grouped queries
  qk_norm: false
  mask_documents: false  # true: a token sees only its own document
  extension: null  # yarn, ntk or interpolated: scales the positions of init_from to a longer model.context
  graft: {revision: null, planes: {paragraph: 8, sentence: 0}, train_base: false, start_token: auto}
seed: 0
tag: null  # starts a separate run with otherwise equal settings
init_from: null  # a run folder or weights file to start from
repeat: null  # a folder or glob of runs, which are trained again from their own settings and code
allow_code: false  # may those runs import the outside code that they name?
run_root: runs

optim:  # for another optimiser, add +optim._target_=torch.optim.SGD and its arguments, such as +optim.momentum=0.9
  betas: [0.9, 0.95]
  weight_decay: 0.1
  clip: 1.0

snapshots: []  # steps whose weights are kept
log_every: 10
probe_documents: 16  # validation documents for the well depth during training; 0 turns it off
micro_batch_size: null  # null: what suits the device
activation_checkpointing: false  # true; auto: if the activations would not fit
compile: auto  # on CUDA
dry_run: false

trainer:  # other arguments of Lightning's Trainer work too, such as callbacks, profiler and fast_dev_run
  accelerator: auto
  devices: 1
  num_nodes: 1
  precision: auto  # 32-true, bf16-mixed, 16-mixed
  cpu_bf16: false  # whether auto takes bf16 on a CPU that has it; the scales from laptop upwards do
  strategy: auto

hydra:
  help:
    header: |
      Train one model, or with -m every combination of the listed values.

        train.py model=random_axial corpus=wikitext2
        train.py -m model=hierarchical,random_axial seed=0,1,2 scale=laptop
        train.py -m +sweep=laptop dry_run=true
        train.py repeat=their_runs/ run_root=mine/
