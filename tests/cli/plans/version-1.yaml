# Every later release must read this file, and give the same batches.
version: 1
seed: 7
steps: 40
batch: 6
sources:
  stories: stories.jsonl
  web: {length: 1e9}
  no: {length: 50, order: in_order}
weights: {stories: 1, web: 1.5, no: 0.5}
schedule:
  - {at: 10, over: 10, weights: {stories: 4, web: 1, no: 1}}
  - {at: 25, skip: 3}
  - {at: 30, batch: 8}
