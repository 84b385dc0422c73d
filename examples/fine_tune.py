"""Fine-tunes a model with LoRA on packed sequences, with a loss on the completions alone. Needs trl and peft.

python examples/fine_tune.py --model HuggingFaceTB/SmolLM2-135M-Instruct --steps 100
"""

import argparse

import datasets
import peft
import pyarrow
import transformers
import trl

import flag_gems


def sums():
    """Stands for your data set."""
    pairs = [(a, b) for a in range(50) for b in range(50)]
    columns = dict(prompt=[f"{a} plus {b} is" for a, b in pairs], completion=[f" {a + b}" for a, b in pairs])
    return datasets.Dataset(pyarrow.table(columns), fingerprint="sums")


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--length", type=int, default=2048, help="of a packed row")
    parser.add_argument("--output", default="adapter")
    arguments = parser.parse_args(argv)

    model = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype="bfloat16").to(flag_gems.device)
    flag_gems.apply_kernels(model)
    flag_gems.enable()

    options = dict(max_steps=arguments.steps, max_length=arguments.length, use_cpu=flag_gems.device == "cpu")
    config = trl.SFTConfig(arguments.output, packing=True, per_device_train_batch_size=1, learning_rate=2e-4, **options)
    lora = peft.LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM")
    trainer = trl.SFTTrainer(model, config, train_dataset=sums(), peft_config=lora)
    trainer.train()
    trainer.save_model()
    print(flag_gems.kernel_report(trainer.model))


if __name__ == "__main__":
    main()
