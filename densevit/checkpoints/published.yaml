# The trained weights that a shipped config's name stands for, under the data that their scores are for.
# Each address and score is from the listing that the comment above it names.

COCO val2017:
  # mmdet's metafiles
  swin_maskrcnn_coco:
    source: https://download.openmmlab.com/mmdetection/v2.0/swin/mask_rcnn_swin-t-p4-w7_fpn_1x_coco/mask_rcnn_swin-t-p4-w7_fpn_1x_coco_20210902_120937-9d6b7cfa.pth
    scores: {box AP: 42.7, mask AP: 39.3}
  swin_tiny_maskrcnn_3x_coco:
    source: https://download.openmmlab.com/mmdetection/v2.0/swin/mask_rcnn_swin-t-p4-w7_fpn_ms-crop-3x_coco/mask_rcnn_swin-t-p4-w7_fpn_ms-crop-3x_coco_20210906_131725-bacf6f7b.pth
    scores: {box AP: 46.0, mask AP: 41.6}
  swin_small_maskrcnn_3x_coco:
    source: https://download.openmmlab.com/mmdetection/v2.0/swin/mask_rcnn_swin-s-p4-w7_fpn_fp16_ms-crop-3x_coco/mask_rcnn_swin-s-p4-w7_fpn_fp16_ms-crop-3x_coco_20210903_104808-b92c91f1.pth
    scores: {box AP: 48.2, mask AP: 43.2}
  dino_r50_coco:
    source: https://download.openmmlab.com/mmdetection/v3.0/dino/dino-4scale_r50_8xb2-12e_coco/dino-4scale_r50_8xb2-12e_coco_20221202_182705-55b2bba2.pth
    scores: {box AP: 49.0}

  # github.com/youngwanLEE/MPViT, detectron2/README.md
  mpvit_tiny_retinanet_coco:
    source: https://dl.dropbox.com/s/0pep3jnx3zvt1zc/retinanet_mpvit_tiny_1x.pth
    scores: {box AP: 41.8}
  mpvit_xsmall_retinanet_coco:
    source: https://dl.dropbox.com/s/4oh8h8wag6yhrir/retinanet_mpvit_xs_1x.pth
    scores: {box AP: 43.8}
  mpvit_small_retinanet_coco:
    source: https://dl.dropbox.com/s/cbcvz3y6t9hun6l/retinanet_mpvit_small_1x.pth
    scores: {box AP: 45.7}
  mpvit_base_retinanet_coco:
    source: https://dl.dropbox.com/s/hznu2ljqbh0fr1z/retinanet_mpvit_base_1x.pth
    scores: {box AP: 47.0}
  mpvit_tiny_retinanet_3x_coco:
    source: https://dl.dropbox.com/s/o66ht73g1shpwhn/retinanet_mpvit_tiny_ms_3x.pth
    scores: {box AP: 44.4}
  mpvit_xsmall_retinanet_3x_coco:
    source: https://dl.dropbox.com/s/8kxauovyyaq8x5b/retinanet_mpvit_xs_ms_3x.pth
    scores: {box AP: 46.1}
  mpvit_small_retinanet_3x_coco:
    source: https://dl.dropbox.com/s/gh00mdtqxoic64e/retinanet_mpvit_small_ms_3x.pth
    scores: {box AP: 47.6}
  mpvit_base_retinanet_3x_coco:
    source: https://dl.dropbox.com/s/z7scimhn6dy06kh/retinanet_mpvit_base_ms_3x.pth
    scores: {box AP: 48.3}
  mpvit_tiny_maskrcnn_coco:
    source: https://dl.dropbox.com/s/pxregez7a3hdqzl/mask_rcnn_mpvit_tiny_1x.pth
    scores: {box AP: 42.2, mask AP: 39.0}
  mpvit_xsmall_maskrcnn_coco:
    source: https://dl.dropbox.com/s/os9vk9co87ppg1y/mask_rcnn_mpvit_xs_1x.pth
    scores: {box AP: 44.2, mask AP: 40.4}
  mpvit_maskrcnn_coco:
    source: https://dl.dropbox.com/s/ucfwkf65qqklcqn/mask_rcnn_mpvit_small_1x.pth
    scores: {box AP: 46.4, mask AP: 42.4}
  mpvit_base_maskrcnn_coco:
    source: https://dl.dropbox.com/s/m7p17jp5qaf41lm/mask_rcnn_mpvit_base_1x.pth
    scores: {box AP: 48.2, mask AP: 43.5}
  mpvit_tiny_maskrcnn_3x_coco:
    source: https://dl.dropbox.com/s/2wu26zurp5u5057/mask_rcnn_mpvit_tiny_ms_3x.pth
    scores: {box AP: 44.8, mask AP: 41.0}
  mpvit_xsmall_maskrcnn_3x_coco:
    source: https://dl.dropbox.com/s/yw85vk53kcdi9ed/mask_rcnn_mpvit_xs_ms_3x.pth
    scores: {box AP: 46.6, mask AP: 42.3}
  mpvit_small_maskrcnn_3x_coco:
    source: https://dl.dropbox.com/s/b0fohmjmggahnny/mask_rcnn_mpvit_small_ms_3x.pth
    scores: {box AP: 48.4, mask AP: 43.9}
  mpvit_base_maskrcnn_3x_coco:
    source: https://dl.dropbox.com/s/9apn9ywk5ujk01s/mask_rcnn_mpvit_base_ms_3x.pth
    scores: {box AP: 49.5, mask AP: 44.5}

  # github.com/whai362/PVT, detection/README.md
  pvtv2_b0_maskrcnn_coco:
    source: https://drive.usercontent.google.com/download?id=1eRDCU0Erv-kWwCFCwU_VljdjpHk9ktAY&export=download&confirm=t
    scores: {box AP: 38.2, mask AP: 36.2}
  pvtv2_b1_maskrcnn_coco:
    source: https://drive.usercontent.google.com/download?id=1Y4xgILkl7bh3-DV3rksZTGlN_VTLAIkO&export=download&confirm=t
    scores: {box AP: 41.8, mask AP: 38.8}
  pvtv2_b2_linear_maskrcnn_coco:
    source: https://drive.usercontent.google.com/download?id=1DWUryElNqWzaNuPafWL0GuOSQxqvqxba&export=download&confirm=t
    scores: {box AP: 44.1, mask AP: 40.5}
  pvt_maskrcnn_coco:
    source: https://drive.usercontent.google.com/download?id=1F3-FBjDLkskZFvhECO3sSkHwBg8Mx_j0&export=download&confirm=t
    scores: {box AP: 45.3, mask AP: 41.2}
  pvtv2_b3_maskrcnn_coco:
    source: https://drive.usercontent.google.com/download?id=1Uq9KpUSLt1-B_6tgVTc1-neuxYBMTI1S&export=download&confirm=t
    scores: {box AP: 47.0, mask AP: 42.5}
  pvtv2_b4_maskrcnn_coco:
    source: https://drive.usercontent.google.com/download?id=1IpdgEHAe3XNlIldk6drzOWRcE-wFCv7v&export=download&confirm=t
    scores: {box AP: 47.5, mask AP: 42.7}
  pvtv2_b5_maskrcnn_coco:
    source: https://drive.usercontent.google.com/download?id=1BvI5XXaGbv3tbLrXbVQ5K45gFVEHbBGX&export=download&confirm=t
    scores: {box AP: 47.4, mask AP: 42.5}
  pvt_tiny_maskrcnn_coco:
    source: https://drive.usercontent.google.com/download?id=1JGcl7ZnDIf-qQjrCXVtb71XeRWOIu7Xf&export=download&confirm=t
    scores: {box AP: 36.7, mask AP: 35.1}
  pvt_small_maskrcnn_coco:
    source: https://drive.usercontent.google.com/download?id=1XGJQTivM_KviRDVvKTPgkJQhFco2oXSA&export=download&confirm=t
    scores: {box AP: 40.4, mask AP: 37.8}
  pvt_medium_maskrcnn_coco:
    source: https://drive.usercontent.google.com/download?id=1m0TFlJOVSLaAA4alVqp_VRckg0uRGTJ-&export=download&confirm=t
    scores: {box AP: 42.0, mask AP: 39.0}
  pvt_large_maskrcnn_coco:
    source: https://drive.usercontent.google.com/download?id=1zG_Ji_GamjQgPbe6hHOjZlIHs5jZbVFL&export=download&confirm=t
    scores: {box AP: 42.9, mask AP: 39.5}

  # The authors' Hugging Face repositories, with the scores in github.com/facebookresearch/detr and roboflow/rf-detr
  detr_r50_coco:
    source: hf:facebook/detr-resnet-50
    scores: {box AP: 42.0}
  detr_r50_dc5_coco:
    source: hf:facebook/detr-resnet-50-dc5
    scores: {box AP: 43.3}
  rfdetr_nano_coco:
    source: hf:Roboflow/rf-detr-nano
    scores: {box AP: 48.4}
  rfdetr_small_coco:
    source: hf:Roboflow/rf-detr-small
    scores: {box AP: 53.0}
  rfdetr_medium_coco:
    source: hf:Roboflow/rf-detr-medium
    scores: {box AP: 54.7}
  rfdetr_large_coco:
    source: hf:Roboflow/rf-detr-large
    scores: {box AP: 56.5}
  rfdetr_seg_nano_coco:
    source: hf:Roboflow/rf-detr-seg-nano
    scores: {mask AP: 40.3}
  rfdetr_seg_small_coco:
    source: hf:Roboflow/rf-detr-seg-small
    scores: {mask AP: 43.1}
  rfdetr_seg_medium_coco:
    source: hf:Roboflow/rf-detr-seg-medium
    scores: {mask AP: 45.3}
  rfdetr_seg_large_coco:
    source: hf:Roboflow/rf-detr-seg-large
    scores: {mask AP: 47.1}

ADE20K val:
  # mmseg's metafiles
  swin_upernet_ade20k:
    source: https://download.openmmlab.com/mmsegmentation/v0.5/swin/upernet_swin_tiny_patch4_window7_512x512_160k_ade20k_pretrain_224x224_1K/upernet_swin_tiny_patch4_window7_512x512_160k_ade20k_pretrain_224x224_1K_20210531_112542-e380ad3e.pth
    scores: {mIoU: 44.41}
  swin_small_upernet_ade20k:
    source: https://download.openmmlab.com/mmsegmentation/v0.5/swin/upernet_swin_small_patch4_window7_512x512_160k_ade20k_pretrain_224x224_1K/upernet_swin_small_patch4_window7_512x512_160k_ade20k_pretrain_224x224_1K_20210526_192015-ee2fff1c.pth
    scores: {mIoU: 47.72}
  swin_base_upernet_ade20k:
    source: https://download.openmmlab.com/mmsegmentation/v0.5/swin/upernet_swin_base_patch4_window7_512x512_160k_ade20k_pretrain_224x224_1K/upernet_swin_base_patch4_window7_512x512_160k_ade20k_pretrain_224x224_1K_20210526_192340-593b0e13.pth
    scores: {mIoU: 47.99}
  pcpvt_small_upernet_ade20k:
    source: https://download.openmmlab.com/mmsegmentation/v0.5/twins/twins_pcpvt-s_uperhead_8x4_512x512_160k_ade20k/twins_pcpvt-s_uperhead_8x4_512x512_160k_ade20k_20211201_233537-8e99c07a.pth
    scores: {mIoU: 46.04}
  pcpvt_base_upernet_ade20k:
    source: https://download.openmmlab.com/mmsegmentation/v0.5/twins/twins_pcpvt-b_uperhead_8x2_512x512_160k_ade20k/twins_pcpvt-b_uperhead_8x2_512x512_160k_ade20k_20211130_141020-02094ea5.pth
    scores: {mIoU: 47.91}
  pcpvt_large_upernet_ade20k:
    source: https://download.openmmlab.com/mmsegmentation/v0.5/twins/twins_pcpvt-l_uperhead_8x2_512x512_160k_ade20k/twins_pcpvt-l_uperhead_8x2_512x512_160k_ade20k_20211201_075053-c6095c07.pth
    scores: {mIoU: 49.35}

  # github.com/youngwanLEE/MPViT, semantic_segmentation/README.md
  mpvit_upernet_ade20k:
    source: https://dl.dropbox.com/s/5opqzboalok7lme/upernet_mpvit_small.pth
    scores: {mIoU: 48.25}
  mpvit_base_upernet_ade20k:
    source: https://dl.dropbox.com/s/shr88fojdcqvhpr/upernet_mpvit_base.pth
    scores: {mIoU: 50.26}

ImageNet val:
  # The backbones' own weights, with the scores in their authors' repositories
  deit_tiny_imagenet:
    source: hf:timm/deit_tiny_patch16_224.fb_in1k
    scores: {top-1: 72.2}
  deit_small_imagenet:
    source: hf:timm/deit_small_patch16_224.fb_in1k
    scores: {top-1: 79.9}
  deit_base_imagenet:
    source: hf:timm/deit_base_patch16_224.fb_in1k
    scores: {top-1: 81.8}
  swin_tiny_imagenet:
    source: hf:timm/swin_tiny_patch4_window7_224.ms_in1k
    scores: {top-1: 81.2}
  pvtv2_b2_imagenet:
    source: hf:timm/pvt_v2_b2.in1k
    scores: {top-1: 82.0}
  mpvit_small_imagenet:
    source: https://dl.dropbox.com/s/y3dnmmy8h4npz7a/mpvit_small.pth
    scores: {top-1: 83.0}
  vit_base_imagenet:
    source: hf:google/vit-base-patch16-224
  mixer_base_imagenet:
    source: hf:timm/mixer_b16_224.goog_in21k_ft_in1k
  resnet50_imagenet:
    source: hf:timm/resnet50.a1_in1k
