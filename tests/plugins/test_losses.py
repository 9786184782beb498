"""Each method's loss and gradient against lightly's, or against the naive formula."""

from contextlib import closing
from dataclasses import replace
from itertools import product
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from support import assert_same, train, trainer
from torch import nn
from torch.distributions import Normal, kl_divergence

from untaught.core import load_encoder
from untaught.launch.commands.check_method.command import TINY_VIT
from untaught.plugins.ijepa import draw_masks


def rows(*shape):
    return torch.randn(16, *shape, requires_grad=True)


def test_simclr(images, tmp_path, lightly):
    loop, z = trainer(images, tmp_path), rows(2, 8)
    assert_same(loop.engine.score({"z": z}, loop.clock).value, lightly.NTXentLoss(0.2)(z[:, 0], z[:, 1]), z)


def test_simclr_with_more_views_is_the_mean_over_each_views_twins(images, tmp_path):
    loop, z = trainer(images, tmp_path), rows(4, 8)
    unit = F.normalize(z.double(), dim=-1).flatten(0, 1)
    log_p = (unit @ unit.T / 0.2).fill_diagonal_(-1e9).log_softmax(1)
    twins = [(i, j) for i, j in product(range(64), repeat=2) if i != j and i // 4 == j // 4]
    assert_same(loop.engine.score({"z": z}, loop.clock).value, -sum(log_p[pair] for pair in twins) / len(twins), z)


def test_byol(images, tmp_path, lightly):
    loop, p, z, negative_cosine = (
        trainer(images, tmp_path, "byol"),
        rows(2, 8),
        rows(2, 8),
        lightly.NegativeCosineSimilarity(),
    )
    expected = 4 + 2 * negative_cosine(p[:, 0], z[:, 1]) + 2 * negative_cosine(p[:, 1], z[:, 0])
    assert_same(loop.engine.score({"p": p, "z": z}, loop.clock).value, expected, p)


@pytest.mark.parametrize(("name", "temperature"), [("moco", 0.07), ("mocov2", 0.2)])
def test_moco(images, tmp_path, name, temperature):
    loop, q, k = trainer(images, tmp_path, name, **{"method.dim": 8}), rows(8), rows(8)
    unit_q, unit_k = F.normalize(q.double()), F.normalize(k.double())
    logits = torch.cat([(unit_q * unit_k).sum(1, keepdim=True), unit_q @ loop.method.queue.rows.double().T], 1)
    expected = F.cross_entropy(logits / temperature, torch.zeros(16, dtype=torch.long))
    assert_same(loop.engine.score({"q": q, "k": k}, loop.clock).value, expected, q)


def test_mae_equals_the_papers_order_of_work(images, tmp_path):
    loop = trainer(images, tmp_path, "mae")
    with closing(loop.batches()) as steps:
        (batch,) = next(steps)
    mae, (x,) = loop.method, batch.views
    vit, keep = mae.backbone.model, batch.uniform("mask", 16).argsort(1)[:, :4]
    errors = []
    for image, kept in zip(x, keep, strict=True):
        patches = vit.patch_embed.proj(image).flatten(1).T + vit.pos_embed[0, 1:]
        seen = mae.decoder_in(vit.norm(vit.blocks(torch.cat([vit.cls_token[0], patches[kept]])[None])))[0]
        restored = mae.mask_token[0].repeat(16, 1).index_put((kept,), seen[1:]) + mae.decoder_positions
        prediction = mae.decoder(torch.cat([seen[:1], restored])[None])[0, 1:]
        target = torch.einsum("chpwq->hwpqc", image.reshape(3, 4, 4, 4, 4)).reshape(16, 48)
        target = (target - target.mean(1, keepdim=True)) / (target.var(1, keepdim=True) + 1e-6) ** 0.5
        errors += [((prediction - target)[patch] ** 2).mean() for patch in range(16) if patch not in kept]
    ours = loop.engine.score(loop.engine.embed(batch, 0, loop.clock), loop.clock).value
    assert_same(ours, torch.stack(errors).mean(), mae.mask_token, vit.patch_embed.proj.weight)
    assert not vit.pos_embed.requires_grad and vit.pos_embed[0, 1:].std() > 0.1


@pytest.fixture
def build(images, tmp_path):
    """A method with these settings, a function that scores its outputs, and one that embeds its first batch."""

    def build(name, backbone="convnet_tiny", step=0, run=None, **config):
        more = {f"method.{key}": value for key, value in config.items()} | (run or {})
        loop = trainer(images, tmp_path, {"name": name}, **{"backbone": backbone, "max_steps": 20, **more})
        clock = replace(loop.clock, index=step)
        with closing(loop.batches()) as steps:
            (batch,) = next(steps)
        return SimpleNamespace(
            method=loop.method,
            batch=batch,
            rng=loop.engine.step(clock).rng,
            embed=lambda: loop.engine.embed(batch, 0, clock),
            score=lambda **out: loop.engine.score(out, clock),
            whole=lambda: loop.engine.score(loop.engine.embed(batch, 0, clock), clock).value,
        )

    return build


def unit(x):
    return F.normalize(x.double(), dim=-1)


@pytest.mark.parametrize("width", [8, 40], ids=["covariance", "gram"])
def test_barlow_twins_and_vicreg(build, lightly, width):
    z = rows(2, width)
    assert_same(build("barlow-twins").score(z=z).value, lightly.BarlowTwinsLoss(0.0051)(*z.unbind(1)), z)
    assert_same(build("vicreg").score(z=z / 2).value, lightly.VICRegLoss()(*(z / 2).unbind(1)), z)


def test_wmse(build, lightly):
    ours, v = build("wmse", dim=4), rows(3, 4)
    torch.set_rng_state(ours.rng.get_state())
    theirs = lightly.wmse_loss.WMSELoss(4, w_size=8, num_samples=3, track_running_stats=False)
    expected = theirs(v.double().transpose(0, 1).flatten(0, 1))
    assert_same(ours.score(v=v).value, expected, v)


def test_lejepa(build, lightly):
    ours, z = build("lejepa", directions=32), rows(5, 8)
    torch.set_rng_state(ours.rng.get_state())
    views = z.transpose(0, 1)
    expected = lightly.LeJEPALoss(sigreg_num_vectors=32)(global_proj=views[:2], local_proj=views[2:])
    assert_same(ours.score(z=z).value, expected, z)


def test_simsiam(build, lightly):
    p, z, cosine = rows(2, 8), rows(2, 8), lightly.NegativeCosineSimilarity()
    value = build("simsiam").score(p=p, z=z).value
    assert_same(value, (cosine(p[:, 0], z[:, 1]) + cosine(p[:, 1], z[:, 0])) / 2, p)
    assert torch.autograd.grad(value, z, allow_unused=True) == (None,)


def test_mocov3(build):
    q, k = rows(2, 8), rows(2, 8)
    terms = [F.cross_entropy(unit(q[:, a]) @ unit(k[:, 1 - a]).T / 0.2, torch.arange(16)) for a in (0, 1)]
    assert_same(build("mocov3").score(q=q, k=k).value, 2 * 0.2 * sum(terms), q)


def test_nnclr(build):
    ours, z, p = build("nnclr", dim=8), rows(2, 8), rows(2, 8)
    queue = ours.method.queue.rows.double()
    neighbours = queue[(unit(z) @ queue.T).argmax(-1)]
    terms = [F.cross_entropy(neighbours[:, a] @ unit(p[:, 1 - a]).T / 0.2, torch.arange(16)) for a in (0, 1)]
    assert_same(ours.score(z=z, p=p).value, sum(terms) / 2, p)


@pytest.mark.parametrize("queued", [0, 24])
def test_swav(build, lightly, queued):
    ours, z = build("swav", step=10, dim=8, queue=16 + queued), rows(4, 8)
    earlier, keys = F.normalize(torch.randn(50, 2, 8), dim=-1), ours.method.prototypes()
    for part in earlier.split(16):
        ours.method.update({"z": part.flatten(1)}, None)
    scores = (F.normalize(z, dim=-1) @ keys.T).unbind(1)
    queue = (earlier[-queued:] @ keys.T).unbind(1) if queued else None
    assert_same(
        ours.score(z=z).value, lightly.SwaVLoss()(scores[:2], scores[2:], queue), z, ours.method.prototypes.weight
    )


def logits(z, prototypes):
    return F.normalize(z, dim=-1) @ prototypes().T


def test_dino_with_its_centre(build, lightly):
    ours, theirs = (
        build("dino", centring="average", dim=8, prototypes=16),
        lightly.DINOLoss(16, warmup_teacher_temp_epochs=0),
    )
    dino = ours.method
    dino.teacher_prototypes.network.weight.normal_()
    for _ in range(2):
        s, t = rows(6, 8), rows(2, 8)
        loss = ours.score(s=s, t=t)
        teacher, student = logits(t.detach(), dino.teacher_prototypes), logits(s, dino.prototypes)
        assert_same(
            loss.value, theirs(teacher.unbind(1), student.unbind(1), teacher_temp=0.04), s, dino.prototypes.weight
        )
        dino.update({name: x.detach() for name, x in loss.means.items()}, None)


@pytest.mark.parametrize("name", ["ibot", "dinov2"])
def test_ibot_and_dinov2_from_the_images_on(build, lightly, name):
    ours = build(
        name,
        TINY_VIT,
        head_norm=False,
        dim=8,
        prototypes=16,
        drop_path=0,
        masked_crops=0.8,
        centring="average",
        shared_head=True,
        run={"views.local.count": 2},
    )
    method, views = ours.method, ours.batch.views
    image, patch = lightly.DINOLoss(16, warmup_teacher_temp_epochs=0), lightly.IBOTPatchLoss(16)
    masks = method.masked_pass.masks(ours.batch)
    mask = torch.zeros_like(masks.masked).scatter(1, masks.order, masks.masked)
    x = torch.cat(views[:2])
    for _ in range(2):
        tokens = method.backbone.tokens(x, edit=lambda p: p * ~mask[..., None] + method.mask_token * mask[..., None])
        s = logits(method.projector(tokens), method.prototypes)
        local = [logits(method.projector(method.backbone(view)), method.prototypes) for view in views[2:]]
        teacher, head = method.teacher.network
        t = logits(head(teacher.tokens(x)), method.teacher_prototypes)
        centre = 0.9 * patch.center.value + 0.1 * t[:, 1:].mean((0, 1))
        expected = image(t[:, 0].chunk(2), [*s[:, 0].chunk(2), *local], teacher_temp=0.04)
        expected = expected + patch(t[:, 1:][mask], s[:, 1:][mask], mask.view(-1, 4, 4))
        if name == "ibot":  # it centres on all patches, and lightly on the masked ones, as DINOv2 does
            patch.center.center = centre
        else:
            expected = expected + 0.1 * sum(map(lightly.KoLeoLoss(eps=1e-12), tokens[:, 0].chunk(2)))
        loss = ours.score(**ours.embed())
        assert_same(loss.value, expected, method.mask_token, method.prototypes.weight, method.backbone.model.cls_token)
        method.update({key: value.detach() for key, value in loss.means.items()}, None)


def test_simdino(build):
    ours, s, t = build("simdino", dim=8), rows(5, 8), rows(2, 8)
    cosines = [(unit(t[:, a]) * unit(s[:, b])).sum(1).mean() for a, b in product(range(2), range(5)) if a != b]
    means = [(unit(s[:, a]) + unit(t[:, a])) / 2 for a in range(2)]
    rates = [torch.logdet(torch.eye(8) + 8 / (16 * 0.05) * Z.T @ Z) / 2 for Z in means]
    assert_same(ours.score(s=s, t=t).value, -sum(cosines) / 8 - (8 + 16) / (8 * 16) * sum(rates) / 2, s)


def test_dinov3_adds_the_error_of_each_crops_gram_matrix_once_anchoring_starts(build):
    rotary = {**TINY_VIT, "name": "vit_small_patch16_dinov3", "init_values": 1.0}
    ours = build("dinov3", rotary, step=14, drop_path=0, masked_crops=0.8)  # 0.7 of its 20 steps
    method, crops = ours.method, torch.cat(ours.batch.views[:2])
    for weight in method.gram_teacher.parameters():  # so that it is neither the student nor the moving average
        weight.add_(torch.randn_like(weight) / 10)
    mask = method.masked_pass.masks(ours.batch).on_grid()[..., None]
    student = method.backbone.tokens(crops, edit=lambda patches: patches * ~mask + method.mask_token * mask)[:, 5:]
    fine = method.gram_teacher.network.model.forward_features(F.interpolate(crops, 32, mode="bicubic"))[:, 5:]
    anchor = F.interpolate(fine.double().mT.reshape(32, 24, 8, 8), 4, mode="bicubic").flatten(2).mT
    gram = sum((s @ s.T - g @ g.T).square().mean() for s, g in zip(unit(student), unit(anchor), strict=True)) / 32

    out, weight = ours.embed(), method.backbone.model.patch_embed.proj.weight
    loss = ours.score(**out)
    assert_same(loss.metrics["gram"], gram, method.mask_token, weight)
    assert_same(loss.value, ours.score(**out | {"gram": torch.zeros(16, 2)}).value + 2 * gram, weight)


def test_esvit_from_the_images_on(build):
    ours = build(
        "esvit",
        head_norm=False,
        centring="average",
        dim=8,
        prototypes=16,
        run={"image_size": 32, "views.local.count": 2},
    )
    method, head, terms = ours.method, ours.method.region_head, []
    method.eval().region_centre.normal_(std=0.1)

    def entropy(t, s, owner, centre):
        p = ((logits(t, owner.teacher_prototypes).double() - centre) / 0.04).softmax(-1)
        return -(p * (logits(s, owner.prototypes).double() / 0.1).log_softmax(-1)).sum(-1).mean()

    teacher, projector = method.teacher.network
    for (a, x), (b, y) in product(enumerate(ours.batch.views[:2]), enumerate(ours.batch.views)):
        if a != b:
            t, s = (net.model.forward_features(z).flatten(2).mT for net, z in ((teacher, x), (method.backbone, y)))
            match = (unit(s) @ unit(t).mT).argmax(-1, keepdim=True)
            region = entropy(head.teacher(t).take_along_dim(match, 1), head.projector(s), head, method.region_centre)
            terms.append((entropy(projector(t.mean(1)), method.projector(s.mean(1)), method, 0) + region) / 2)
    assert_same(ours.whole(), sum(terms) / len(terms), head.prototypes.weight, method.backbone.model[0].weight)


def test_ijepa_one_block_at_a_time(build):
    ours = build("ijepa", TINY_VIT, run={"image_size": 32})
    method, (x,), errors = ours.method, ours.batch.views, []
    contexts, targets = draw_masks(8, 4, 16, ours.rng)
    for image, pick in zip(x, (ours.batch.uniform("mask") * len(contexts)).long(), strict=True):
        vit, context = method.backbone.model, contexts[pick]
        h = method.teacher.network.model.forward_features(image[None])[0].double()
        h = (h - h.mean(1, keepdim=True)) / (h.var(1, correction=0, keepdim=True) + 1e-5).sqrt()
        patches = vit.patch_embed.proj(image).flatten(1).T + vit.pos_embed[0]
        seen = method.predictor_in(vit.norm(vit.blocks(patches[context][None])))[0] + method.positions[context]
        for block in targets[pick]:
            assert not set(block.tolist()) & set(context.tolist())
            z = method.predictor(torch.cat([seen, method.mask_token + method.positions[block]])[None])[
                0, len(context) :
            ]
            gap = (method.predictor_out(z) - h[block]).abs()
            errors.append(torch.where(gap < 1, gap**2 / 2, gap - 0.5).mean())
    assert_same(ours.whole(), torch.stack(errors).mean(), method.mask_token, vit.patch_embed.proj.weight)


def test_distill_shows_the_teacher_the_same_pixels(build, images, tmp_path):
    teacher = train(images, tmp_path / "teacher", "mae", **{"normalisation.mean": [0.1, 0.2, 0.9]})["run"]
    ours, encoder = build("distill", teacher=teacher), load_encoder(teacher)
    method, (x,) = ours.method, ours.batch.views
    mean, std = (torch.tensor(v).view(3, 1, 1) for v in ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)))
    t = encoder.network.model.forward_features((x * std + mean - encoder.mean) / encoder.std).double()
    t = (t - t.mean(-1, keepdim=True)) / (t.var(-1, correction=0, keepdim=True) + 1e-5).sqrt()
    grid = method.backbone.model.forward_features(x)
    patches = method.patch_head(F.interpolate(grid, 4, mode="bilinear").flatten(2).mT)
    expected = (method.head(grid.mean((2, 3))) - t[:, 0]).square().mean() + (patches - t[:, 1:]).square().mean()
    assert_same(ours.whole(), expected, method.backbone.model[0].weight, method.patch_head.weight)


def bank_nce(z, index, bank, noise, partition=None):
    """Returns the loss and Z."""
    own = bank.double()[index]
    scores = (torch.cat([(unit(z) * own).sum(1, keepdim=True), unit(z) @ bank.double()[noise].T], 1) / 0.2).exp()
    partition = partition or len(bank) * scores.mean().item()
    p, ratio = scores / partition, len(noise) / len(bank)
    return (-(p / (p + ratio))[:, 0].log() - (ratio / (p + ratio))[:, 1:].log().sum(1)).mean(), partition


def test_cmc_scores_each_view_against_the_others_bank(build):
    ours, z, i = build("cmc", fill_bank=False, dim=8, negatives=20), rows(2, 8), torch.arange(16) * 3
    cmc, noise, partitions = ours.method, [torch.randint(100, (20,), generator=ours.rng) for _ in "ab"], [None, None]
    for _ in range(2):
        banks, loss = [cmc.colour_bank.rows.clone(), cmc.light_bank.rows.clone()], ours.score(z=z, i=i)
        terms, partitions = zip(*map(bank_nce, z.unbind(1), (i, i), banks, noise, partitions), strict=True)
        assert_same(loss.value, sum(terms), z)
        cmc.update({name: x.detach() for name, x in (loss.means | loss.rows).items()}, None)
        torch.testing.assert_close(cmc.light_bank.rows[i], unit(banks[1][i] + unit(z[:, 0])).float())


def test_pirl(build):
    ours, f, g, i = (
        build("pirl", fill_bank=False, dim=8, negatives=20, tile_weight=0.3),
        rows(8),
        rows(8),
        torch.arange(16) * 3,
    )
    bank, (first, second) = ours.method.bank.rows, (torch.randint(100, (20,), generator=ours.rng) for _ in "ab")
    image, partition = bank_nce(f, i, bank, first)
    assert_same(ours.score(f=f, g=g, i=i).value, 0.7 * image + 0.3 * bank_nce(g, i, bank, second, partition)[0], f, g)


@pytest.mark.parametrize(("name", "directions", "scale"), [("cpc", 1, 1), ("cpcv2", 4, 0.1)])
def test_cpc(build, name, directions, scale):
    ours = build(name, grid=4, first_offset=2, offsets=2, dim=3, group=8, logit_scale=scale)
    z, p, terms = rows(directions, 4, 4, 3), rows(directions, 4, 4, 2, 3), {2: [], 3: []}
    for image, way, row, column, k in product(range(16), range(directions), range(2), range(4), terms):
        if row + k < 4:
            scores = z[image // 8 * 8 :][:8, way].double() @ p[image, way, row, column, k - 2].double() * scale
            terms[k].append(scores.exp().sum().log() - scores[image % 8, row + k, column])
    expected = directions * sum(torch.stack(own).mean() for own in terms.values()) / 2
    assert_same(ours.score(targets=z, predictions=p).value, expected, z, p)


def test_cpcs_context_never_sees_later_rows(build):
    ours, z = build("cpc", grid=4, context_depth=3), rows(4, 4, 256)
    (grad,) = torch.autograd.grad(ours.method.heads[0](z)[1][:, 1].sum(), z)
    assert (grad.abs().sum((0, 2, 3)) > 0).tolist() == [True, True, False, False]
    assert not any("BatchNorm" in type(layer).__name__ for layer in ours.method.modules())


def cross_entropy(scores, labels):
    return (
        -(scores.double().exp() / scores.double().exp().sum(1, keepdim=True))[range(len(labels)), labels].log().mean()
    )


def test_rotnet(build):
    ours = build("rotnet")
    (x,), method = ours.batch.views, ours.method
    turned = torch.cat([x, x.mT.flip(2), x.flip(2, 3), x.mT.flip(3)])
    expected = cross_entropy(method.head(method.backbone(turned)), torch.arange(64) // 16)
    assert_same(ours.whole(), expected, method.head.weight)


def test_jigsaw_shuffles_the_tiles_that_it_is_asked_about(build):
    ours = build("jigsaw")
    (x,), method, answer = ours.batch.views, ours.method.eval(), ours.embed()["answer"]
    shuffled = torch.stack([tiles[method.orders[number]] for tiles, number in zip(x, answer, strict=True)])
    scores = method.head(method.tile_head(method.backbone(shuffled.flatten(0, 1))).view(16, -1))
    assert_same(ours.whole(), cross_entropy(scores, answer), method.head.weight)
    distances = (method.orders[:, None] != method.orders).sum(-1).float()
    assert distances.fill_diagonal_(9).min() > 0 and distances.mean() > 8.05  # random ones differ in 8 places


@pytest.mark.parametrize("name", ["supervised", "deepcluster", "sela"])
def test_classifiers(build, name):
    ours = build(name)
    method, batch, scores = ours.method, ours.batch, ours.embed()["logits"]
    labels = (batch.labels if name == "supervised" else method.labels[batch.index]).long().view(16, -1).T
    heads = zip(scores.chunk(len(labels), 1), labels, strict=True)
    expected = sum(cross_entropy(*head) for head in heads) / len(labels)
    assert_same(ours.whole(), expected, next(method.parameters()))


def squared_error(drawn, x):
    return ((drawn.double() - x.double()) ** 2).sum() / len(x)


@pytest.mark.parametrize("name", ["autoencoder", "denoising-autoencoder", "stacked-autoencoder"])
def test_autoencoders_draw_the_clean_image(build, name):
    ours = build(name, step=19, **({} if name == "autoencoder" else {"corruption": "masking", "strength": 0.3}))
    (x,), method = ours.batch.views, ours.method
    shown = x if name == "autoencoder" else x * (ours.batch.uniform("noise", 3, 16, 16) >= 0.3)
    expected = squared_error(method.decoder(method.bottleneck(method.backbone(shown))), x)
    assert_same(ours.whole(), expected, method.bottleneck.weight)


def test_a_stacked_stage_denoises_the_clean_codes_below_it(build):
    ours = build("stacked-autoencoder", step=2, corruption="masking", strength=0.3, layerwise_share=0.4)
    (x,), layers = ours.batch.views, list(ours.method.backbone.model)
    clean = nn.Sequential(*layers[:3])(x).detach()
    code = nn.Sequential(*layers[3:6])(clean * (ours.batch.uniform("noise", 32, 16, 16) >= 0.3))
    assert_same(ours.whole(), squared_error(ours.method.stage_decoders[1](code), clean), layers[3].weight)
    assert torch.autograd.grad(ours.whole(), layers[0].weight, allow_unused=True) == (None,)


def test_the_contraction_is_the_whole_jacobians(build):
    ours = build("contractive-autoencoder", code=3, contraction=100)
    (x,), method, v = ours.batch.views, ours.method, ours.batch.normal("v", 3)

    def encode(x):
        return F.layer_norm(method.bottleneck(method.backbone(x)), [3])

    jacobian = torch.autograd.functional.jacobian(lambda x: encode(x).sum(0), x, create_graph=True).flatten(2)
    penalty = torch.einsum("bc,cbp->bp", v.double(), jacobian.double()).square().sum() / 16
    expected = squared_error(method.decoder(encode(x)), x) + 100 * penalty
    assert_same(ours.whole(), expected, method.backbone.model[0].weight)


def test_vae_is_the_negative_evidence_bound(build):
    ours = build("vae", code=4, pixel_std=0.7)
    (x,), method = ours.batch.views, ours.method
    features = method.backbone(x)
    q = Normal(method.bottleneck(features).double(), method.log_variance(features).double().exp().sqrt())
    drawn = method.decoder((q.loc + q.scale * ours.batch.normal("epsilon", 4)).float()).double()
    likelihood = Normal(drawn, 0.7).log_prob(x) - Normal(drawn, 0.7).log_prob(drawn)
    expected = (kl_divergence(q, Normal(0, 1)).sum() - likelihood.sum()) / 16
    assert_same(ours.whole(), expected, method.log_variance.weight, method.bottleneck.weight)
