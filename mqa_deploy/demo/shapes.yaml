# A YOLO26-style detector small enough to ship.
nc: 3
end2end: true
reg_max: 1
backbone:
  - [-1, 1, Conv, [8, 3, 2]]
  - [-1, 1, Conv, [16, 3, 2]]
  - [-1, 1, Conv, [32, 3, 2]]
  - [-1, 1, C3k2, [32, false]] # 3: P3
  - [-1, 1, Conv, [48, 3, 2]]
  - [-1, 1, C3k2, [48, false]] # 5: P4
  - [-1, 1, Conv, [64, 3, 2]]
  - [-1, 1, C2PSA, [64]]
  - [-1, 1, MobileMQA, [64, 4, 7]] # 8: P5
head:
  - [-1, 1, nn.Upsample, [null, 2, nearest]]
  - [[-1, 5], 1, Concat, [1]]
  - [-1, 1, C3k2, [48, false]]
  - [-1, 1, MobileMQA, [48, 4, 7]] # 12: P4
  - [-1, 1, nn.Upsample, [null, 2, nearest]]
  - [[-1, 3], 1, Concat, [1]]
  - [-1, 1, C3k2, [32, false]] # 15: P3
  - [[15, 12, 8], 1, Detect, [nc]]
