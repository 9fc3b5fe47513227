_base_ = "./cascade-mask-rcnn_swin-t_fpn_3x_coco.py"

model = dict(roi_head=dict(mask_roi_extractor=None, mask_head=None))
for loader in (_base_.train_dataloader, _base_.val_dataloader, _base_.test_dataloader):
    for step in loader.dataset.pipeline:
        if step.type == "LoadAnnotations":
            step.with_mask = False
del loader, step
val_evaluator = dict(metric=["bbox"])
test_evaluator = dict(metric=["bbox"])
best_metric = "coco/bbox_mAP"
