# The paper's setting for Tables 4 and 5. For the others it marks Qwen/Qwen2.5-7B: change `model`, and `donor` to
# Qwen/Qwen2.5-7B-Instruct. Put a chat data set, such as a part of UltraChat, beside this file first.
model: mistralai/Mistral-7B-v0.3
donor: mistralai/Mistral-7B-Instruct-v0.3
unrelated: [meta-llama/Meta-Llama-3-8B, Qwen/Qwen2.5-7B]
estimators: [openai-community/gpt2, meta-llama/Meta-Llama-3-8B-Instruct]
finetune_data: chat.jsonl
embed:
  gradient_checkpointing: true
