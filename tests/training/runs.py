"""Short Trainer runs on fixed data."""

from transformers import Trainer, TrainingArguments

from tests import tiny


def create_dataset():
    return [{"input_ids": ids, "labels": ids} for ids in tiny.tokens(16, 24)]


def create_trainer(model, output_directory, **options):
    defaults = {"max_steps": 4, "per_device_train_batch_size": 4, "learning_rate": 1e-3, "logging_steps": 1}
    cpu_options = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "save_strategy": "no"}
    return Trainer(
        model, TrainingArguments(output_directory, **(defaults | cpu_options | options)), train_dataset=create_dataset()
    )


def get_log_history(run, key="loss"):
    return [entry[key] for entry in run.state.log_history if key in entry]
