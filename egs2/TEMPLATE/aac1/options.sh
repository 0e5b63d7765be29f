# shellcheck shell=bash disable=SC2034
# The options of run.sh, with their defaults. A recipe's run.sh, then --config files, then the command line
# change them. --stop-stage and --stop_stage are the same.

## Running
stage=1                  # the first stage to run
stop_stage=12            # the last
status=false             # true: only say which steps are current; nothing is written
workdir=.                # holds downloads/, data/, dump/ and exp/
tag=                     # names exp/<tag>; by default after aac_config
ngpu=1                   # GPUs for training; above 0, stages 4 to 7 use one too
nj=                      # parallel jobs of one thread in stages 3, 4 and 7; by default the cores, up to 8, or one a GPU
inference_nj=            # the same in stage 10; by default nj, or 1 on a GPU
num_threads=             # threads of a job that runs alone, such as training; by default the cores, up to 8
gpu_inference=           # true or false: a GPU in stages 10 and 11; by default if ngpu is above 0

## Data
train_set=               # fine-tuned on, and the source of the mix-ups
valid_set=               # chooses the checkpoint and the reranking weights
test_sets=               # decoded and scored
pretrain_sets=           # pre-trained on, beside the mix-ups
max_bad_share=0.1        # of a pre-training set's clips, so many may be unusable and left out

## Mix-ups
mixup_source=rule        # published, llm, rule or none
mixup_count=50000        # how many; of the published ones, at most so many
mixup_fluency=true       # filter published and LLM captions with FENSE's detector
mixup_args=              # for the LLM, such as "--model NAME --concurrency 16"

## Training
aac_config=conf/train.yaml          # the model and its pre-training
aac_args=                           # laid over it, such as "--max_epoch 20 --optim_conf lr=1e-4"
finetune_config=conf/finetune.yaml  # what differs in fine-tuning
finetune_args=                      # laid over it
reward_config=                      # adds reward training after fine-tuning: what differs in it
reward_args=                        # laid over it
feats_type=                         # dumped (the default); raw: the encoder runs in the loop; extracted: feats.scp
pretrain_tag=                       # share this tag's pre-training, as a sweep over fine-tuning does
finetune_tag=                       # share this tag's fine-tuning too, as a sweep over reward training does
pretrained_model=                   # fine-tune this model, and skip stages 6 to 8

## Decoding and scoring
inference_config=conf/decode.yaml   # how to decode and rerank
inference_args=                     # laid over it, such as "--method beam" or "--tune_rerank true"
inference_tag=                      # names exp/<tag>/decode/<inference_tag>; by default after the config and the model
inference_aac_model=                # a checkpoint of stage 9, such as 3epoch.pth; or any model, and skip stages 3 to 9
ensemble_tags=                      # decode these tags' models together, and skip stages 3 to 9
metrics=                            # only these, such as "bleu cider_d"; by default all that can be computed
score_valid=false                   # score the validation set too, to choose settings by
retrieval=false                     # score text-to-audio retrieval too
compare_with_paper=false            # results list their departures from the paper, and show its figures

## Submission
submission_set=                            # the set to caption for DCASE
submission_tags=                           # up to four of TAG or TAG/INFERENCE_TAG; by default this run's
submission_label=Lastname_Institute_task6  # the systems are numbered after it
submission_template=                       # this year's meta YAML, filled in with your details
submission_report=                         # the technical report, a PDF

## Ablation
other_encoder_args=      # what ablation.sh lays over aac_config for its rows with another encoder
variant=                 # set by ablation.sh
