import torch

import densevit


def test_the_confusion_matrix_counts_each_image_once(tmp_path):
    metric = densevit.Accuracy(confusion_matrix=str(tmp_path / "confusion.png"))
    metric.dataset_meta = dict(classes=["cat", "dog"])
    pairs = [(0, 0), (0, 1), (0, 1), (1, 1)]
    metric.process(None, [dict(gt_label=true, pred_score=torch.eye(2)[guess]) for true, guess in pairs])
    assert metric.evaluate(len(pairs))["accuracy/top1"] == 50
    assert (tmp_path / "confusion.csv").read_text().splitlines()[1:] == ["cat,1,2", "dog,0,1"]
    assert (tmp_path / "confusion.png").is_file()
