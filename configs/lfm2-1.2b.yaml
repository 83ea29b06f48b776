description: LFM2 1.2B.
source: LiquidAI/LFM2-1.2B
