"""What Qwen-VL and SAM need on the host: their processors, and SAM's data and fine-tuning."""
