"""The work of the whole hook in Ignite and in Lightning, each with its own built-in parts."""

import json
import logging
import signal
import warnings

import lightning
import torch
from greenlet import getcurrent, greenlet
from ignite import handlers, metrics
from ignite.engine import Engine, Events
from lightning.pytorch import callbacks, loggers


def in_turns(loop):
    """Make a generator of `loop(job, after_step)`, which yields at the end of each turn."""

    def generator(job):
        caller = getcurrent()
        own = greenlet(lambda: loop(job, lambda step: job.ends_turn(step) and caller.switch()))
        while not own.dead:
            yield own.switch()

    return generator


@in_turns
def with_ignite(job, after_step):
    def train(engine, batch):
        job.optimizer.zero_grad()
        (loss := job.loss_fn(job.model, batch)).backward()
        job.optimizer.step()
        job.scheduler.step()
        return loss.detach()

    @torch.no_grad()
    def judge(engine, batch):
        return job.model(batch[0]), batch[1]

    def score(engine):
        return -engine.state.metrics["val/loss"]

    trainer, evaluator = Engine(train), Engine(judge)
    disk = handlers.DiskSaver(job.folder, require_empty=False)
    metrics.RunningAverage(output_transform=lambda loss: loss).attach(trainer, "loss")
    metrics.Loss(torch.nn.functional.cross_entropy).attach(evaluator, "val/loss")
    handlers.ProgressBar().attach(trainer, ["loss"])
    best = handlers.Checkpoint({"model": job.model}, disk, "best", score)
    evaluator.add_event_handler(Events.COMPLETED, best)
    evaluator.add_event_handler(Events.COMPLETED, handlers.EarlyStopping(5, score, trainer))
    signal.signal(signal.SIGTERM, lambda *_: trainer.terminate())
    stepped, on = Events.ITERATION_COMPLETED, trainer.add_event_handler
    on(Events.EPOCH_STARTED, lambda: job.loader.sampler.set_epoch(trainer.state.epoch - 1))

    @trainer.on(stepped(event_filter=lambda engine, step: job.judges(step)))
    def evaluate():
        job.model.eval()
        evaluator.run(job.val)
        job.model.train()

    @trainer.on(stepped(event_filter=lambda engine, step: step % 50 == 0 or job.judges(step)))
    def log():
        row = {"step": trainer.state.iteration, "lr": job.optimizer.param_groups[0]["lr"]}
        with open(job.folder / "metrics.jsonl", "a") as file:
            print(json.dumps(row | trainer.state.metrics | evaluator.state.metrics), file=file)

    parts = {"model": job.model, "optimizer": job.optimizer, "lr": job.scheduler, "run": trainer}
    on(stepped(every=job.period), handlers.Checkpoint(parts, disk, n_saved=3))
    on(stepped, lambda: after_step(trainer.state.iteration))
    on(stepped(once=job.steps), trainer.terminate)
    trainer.run(job.loader, max_epochs=job.steps)


class Module(lightning.LightningModule):
    def __init__(self, job, after_step):
        super().__init__()
        self.job, self.model, self.after_step = job, job.model, after_step

    def training_step(self, batch):
        self.log("loss", loss := self.job.loss_fn(self.model, batch), prog_bar=True)
        return loss

    def validation_step(self, batch):
        self.log("val/loss", self.job.loss_fn(self.model, batch), batch_size=len(batch[1]))

    def on_train_batch_end(self, *_):
        self.trainer.val_check_batch = 1 if self.job.judges(self.global_step) else 10**9
        self.after_step(self.global_step)

    def configure_optimizers(self):
        return [self.job.optimizer], [{"scheduler": self.job.scheduler, "interval": "step"}]


@in_turns
def with_lightning(job, after_step):
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="lightning")
    best = {"monitor": "val/loss", "save_weights_only": True, "save_on_train_epoch_end": False}
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_steps=job.steps,
        val_check_interval=500,
        check_val_every_n_epoch=None,
        num_sanity_val_steps=0,
        enable_model_summary=False,
        logger=loggers.CSVLogger(job.folder),
        log_every_n_steps=50,
        callbacks=[
            callbacks.ModelCheckpoint(job.folder / "best", **best),
            callbacks.EarlyStopping("val/loss", patience=5, check_on_train_epoch_end=False),
            callbacks.ModelCheckpoint(job.folder / "last", every_n_train_steps=job.period),
            callbacks.LearningRateMonitor(),
            callbacks.TQDMProgressBar(),
        ],
    )
    trainer.fit(Module(job, after_step), job.loader, job.val)
