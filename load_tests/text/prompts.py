"""Requests of the kinds that an assistant gets. A language model wrote them for this benchmark."""

CHATS = [
    "I was charged twice for my March invoice. Write a short, polite email to the billing team about it.",
    "What is the difference between a debit card and a credit card?",
    "Write a Python function that returns the n most common words in a text.",
    "Plan a two-day trip to Lisbon for a family with small children.",
    "Explain to a ten-year-old why the sky is blue.",
    "My internet drops every evening at about eight. What could be wrong, and what should I try first?",
    "Tell me a short story about a lighthouse keeper who finds a message in a bottle.",
    "A train leaves at 9:40 and travels 210 km at 84 km/h. When does it arrive? Show your steps.",
]

_LETTER = (
    "Dear Ms Okafor, thank you for calling us on Tuesday about the boiler in your flat. Our enginer visited on "
    "Wednesday morning and found that the pressure valve had failed. He has ordered a new part, which should arive "
    "within five working days. Until then the heating will work, but the hot water may be slow to come. We will ring "
    "you to agree a time for the repair, and there will be no charge, since the boiler is still under warranty. If "
    "the pressure falls below one bar, please switch the boiler off and call our emergency line at once."
)
_FUNCTION = '''def total_due(items, tax_rate, discount=0):
    """Add up an order."""
    subtotal = 0
    for item in items:
        if item["quantity"] < 0:
            raise ValueError("A quantity cannot be negative")
        subtotal += item["price"] * item["quantity"]
    if discount > subtotal:
        discount = subtotal
    taxed = (subtotal - discount) * (1 + tax_rate)
    return round(taxed, 2)'''

# Their replies mostly copy them.
EDITS = [
    f"Correct the spelling in this letter, and change nothing else:\n\n{_LETTER}",
    f"Rename the variable subtotal to net in this function. Reply with the code only.\n\n{_FUNCTION}",
]
