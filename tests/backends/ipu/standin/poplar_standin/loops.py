"""fit, evaluate and predict as the SDK runs them: whole executions, with callbacks in between."""

import tensorflow as tf
from keras import callbacks as callbacks_module
from keras.engine import data_adapter, training
from keras.utils import tf_utils

from . import compiler
from .feeding import Feed


class Loops:
    """Mixed into a model. The unused arguments concern Python generators, which the SDK refuses."""

    def _feed(self, name, x, **arguments):
        if name != "predict":
            self._assert_compile_was_called()
        training._disallow_inside_tf_function(name)
        if self.run_eagerly:
            raise RuntimeError("A model on the IPU cannot run eagerly.")
        return Feed(self, compiler.replica_count(self), x, **arguments)

    def _callback_list(self, callbacks, verbose, epochs, feed):
        if isinstance(callbacks, callbacks_module.CallbackList):
            return callbacks
        return callbacks_module.CallbackList(
            callbacks, True, verbose != 0, model=self, verbose=verbose, epochs=epochs, steps=feed.inferred_steps
        )

    def _accumulation_count(self, steps_per_execution):
        settings = self._ipu
        if settings.pipeline and settings.pipeline_count is None:
            raise ValueError("Training a pipeline needs gradient_accumulation_steps_per_replica.")
        count = settings.pipeline_count if settings.pipeline else settings.accumulation_count or 1
        if steps_per_execution % count:
            raise RuntimeError(
                f"steps_per_execution, {steps_per_execution}, is not a multiple of {count} to accumulate."
            )
        return count

    def _program(self, kind, feed):
        """The SDK keeps one tf.function per kind, which traces again for a new step count or element spec.

        A pipeline's function is replaced when the step count changes, so going back to an earlier count compiles anew.
        """
        steps, pipelined = feed.steps_per_execution, self._ipu.pipeline is not None
        depth = self._accumulation_count(steps) if kind == "train" else steps if pipelined else 1
        programs = self._ipu.programs.setdefault(kind, {})
        if pipelined and any(earlier != steps for earlier, _ in programs):
            programs.clear()
        key = (steps, repr(tf.nest.map_structure(lambda s: (s.shape.as_list(), s.dtype.name), feed.element_spec)))
        if key not in programs or programs[key].executable.stale:
            compiler.check_overrides(self, kind)
            programs[key] = compiler.Program(self, kind, feed.element_spec, steps, depth)
        return programs[key]

    def _execute(self, kind, feed, iterator, step, begin, end, logs_of):
        """One execution and its batch callbacks; returns the logs that the callbacks were given."""
        if not self._ipu.asynchronous:
            begin(step)
        results = self._program(kind, feed).execute(iterator)
        if not self._ipu.asynchronous:
            logs = logs_of(results)
            end(step + feed.step_increment, logs)
            return [logs]
        every = [logs_of([result]) for result in results]
        for offset, logs in enumerate(every):
            begin(step + offset)
            end(step + offset, logs)
        return every

    def fit(
        self,
        x=None,
        y=None,
        batch_size=None,
        epochs=1,
        verbose="auto",
        callbacks=None,
        validation_split=0.0,
        validation_data=None,
        shuffle=True,
        class_weight=None,
        sample_weight=None,
        initial_epoch=0,
        steps_per_epoch=None,
        validation_steps=None,
        validation_batch_size=None,
        validation_freq=1,
        max_queue_size=10,
        workers=1,
        use_multiprocessing=False,
    ):
        if validation_split:
            arrays = (x, y, sample_weight)
            (x, y, sample_weight), validation_data = data_adapter.train_validation_split(arrays, validation_split)
        with self.distribute_strategy.scope():
            data = {"y": y, "sample_weight": sample_weight, "batch_size": batch_size, "class_weight": class_weight}
            length = {"steps_per_epoch": steps_per_epoch, "initial_epoch": initial_epoch, "epochs": epochs}
            feed = self._feed("fit", x, shuffle=shuffle, **data, **length)
            self._accumulation_count(feed.steps_per_execution)
            callbacks = self._callback_list(callbacks, 1 if verbose == "auto" else verbose, epochs, feed)
            hooks = (callbacks.on_train_batch_begin, callbacks.on_train_batch_end, _last_step_of_last_replica)
            self.stop_training, logs = False, None
            self._train_counter.assign(0)
            callbacks.on_train_begin()
            for epoch, iterator in feed.enumerate_epochs():
                self.reset_metrics()
                callbacks.on_epoch_begin(epoch)
                # stop_training is looked at only after an execution, so an epoch that has begun runs at least one.
                for step in feed.steps():
                    logs = dict(self._execute("train", feed, iterator, step, *hooks)[-1])
                    self._train_counter.assign_add(feed.steps_per_execution)
                    if self.stop_training:
                        break
                if validation_data and self._should_eval(epoch, validation_freq):
                    val_x, val_y, val_weight = data_adapter.unpack_x_y_sample_weight(validation_data)
                    size = validation_batch_size or batch_size
                    scores = self.evaluate(
                        val_x, val_y, size, 0, val_weight, validation_steps, callbacks, return_dict=True
                    )
                    logs.update({f"val_{name}": value for name, value in scores.items()})
                callbacks.on_epoch_end(epoch, logs)
                if self.stop_training:
                    break
            callbacks.on_train_end(logs=logs)
            return self.history

    def evaluate(
        self,
        x=None,
        y=None,
        batch_size=None,
        verbose=1,
        sample_weight=None,
        steps=None,
        callbacks=None,
        max_queue_size=10,
        workers=1,
        use_multiprocessing=False,
        return_dict=False,
        **kwargs,
    ):
        with self.distribute_strategy.scope():
            data = {"y": y, "sample_weight": sample_weight, "batch_size": batch_size}
            feed = self._feed("evaluate", x, steps_per_epoch=steps, **data)
            callbacks = self._callback_list(callbacks, verbose, 1, feed)
            hooks = (callbacks.on_test_batch_begin, callbacks.on_test_batch_end, _last_step_of_last_replica)
            callbacks.on_test_begin()
            for _, iterator in feed.enumerate_epochs():
                self.reset_metrics()
                for step in feed.steps():
                    logs = self._execute("evaluate", feed, iterator, step, *hooks)[-1]
            logs = tf_utils.sync_to_numpy_or_python_type(logs)
            callbacks.on_test_end(logs=logs)
            return logs if return_dict else training.flatten_metrics_in_order(logs, self.metrics_names)

    def predict(
        self,
        x,
        batch_size=None,
        verbose=0,
        steps=None,
        callbacks=None,
        max_queue_size=10,
        workers=1,
        use_multiprocessing=False,
    ):
        with self.distribute_strategy.scope():
            feed = self._feed("predict", x, batch_size=batch_size, steps_per_epoch=steps)
            callbacks = self._callback_list(callbacks, verbose, 1, feed)
            hooks = (callbacks.on_predict_batch_begin, callbacks.on_predict_batch_end, _all_rows)
            batches = []
            callbacks.on_predict_begin()
            for _, iterator in feed.enumerate_epochs():
                for step in feed.steps():
                    batches += [logs["outputs"] for logs in self._execute("predict", feed, iterator, step, *hooks)]
            callbacks.on_predict_end()
        return tf_utils.sync_to_numpy_or_python_type(_concatenate(batches))


def _last_step_of_last_replica(results):
    return results[-1][-1]


def _all_rows(results):
    return {"outputs": _concatenate([own for step in results for own in step])}


def _concatenate(batches):
    return tf.nest.map_structure(lambda *parts: tf.concat(parts, axis=0), *batches)
